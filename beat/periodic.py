"""The beat schedule. Only the scheduler that holds the lease runs it."""

from collections.abc import Callable

from celery import Celery, beat

from mlsched.daemon.celery_app import add_task
from mlsched.store.broker import SCHEDULER_QUEUE

from .scheduler import Scheduler


def add_periodic_tasks(app: Celery, scheduler: Scheduler, show_health: Callable[[], None]) -> None:
    def check_nodes() -> None:
        scheduler.check_nodes()
        show_health()

    every_seconds = {
        "update_priorities": (scheduler.update_priorities, 1.0),
        "schedule": (scheduler.schedule, 1.0),
        "check_nodes": (check_nodes, 5.0),
    }
    schedule = {}
    for name, (function, seconds) in every_seconds.items():
        add_task(app, f"mlsched.beat.{name}", function)
        schedule[name] = {
            "task": f"mlsched.beat.{name}",
            "schedule": seconds,
            "options": {"queue": SCHEDULER_QUEUE},
        }
    app.conf.beat_schedule = schedule


def run_beat(app: Celery) -> None:
    # The base scheduler keeps no file: a missed tick needs no making up.
    beat.Service(app, max_interval=1, scheduler_cls=beat.Scheduler).start()

"""The beat schedule. Only the scheduler that holds the lease runs it."""

from collections.abc import Callable
from functools import partial

from celery import Celery, beat

from mlsched.daemon.celery_app import add_task
from mlsched.store.broker import SCHEDULER_QUEUE

from .scheduler import PERIODS, Scheduler


def add_periodic_tasks(app: Celery, scheduler: Scheduler, show_health: Callable[[], None]) -> None:
    def tick(name: str) -> None:
        scheduler.tick(name)
        show_health()

    for name, seconds in PERIODS.items():
        add_periodic_task(app, name, seconds, partial(tick, name))


def add_periodic_task(app: Celery, name: str, seconds: float, run: Callable[[], None]) -> None:
    add_task(app, task := f"mlsched.beat.{name}", run)
    entry = {"task": task, "schedule": seconds, "options": {"queue": SCHEDULER_QUEUE}}
    app.conf.beat_schedule = {**app.conf.beat_schedule, name: entry}


def run_beat(app: Celery) -> None:
    # The base scheduler keeps no file: a missed tick needs no making up.
    beat.Service(app, max_interval=1, scheduler_cls=beat.Scheduler).start()

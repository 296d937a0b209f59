"""The beat schedule. Only the scheduler that holds the lease runs it."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery import Celery, beat, schedules

from mlsched.daemon.celery_app import add_task
from mlsched.store.broker import SCHEDULER_QUEUE

from .periodic import PERIODS
from .scheduler import Scheduler

#: How often a task runs while the cluster gives it nothing to do.
RESTING_SECONDS = 10.0


def _steady_now() -> datetime:
    """By the wall clock, beat would stand still for as long as that was set back."""
    return datetime.fromtimestamp(time.monotonic(), UTC)


class _Resting(schedules.schedule):
    """Slows down while there is nothing for the task to do, to spare an idle cluster's CPU."""

    def __init__(self, seconds: float, is_needed: Callable[[], bool]) -> None:
        super().__init__(seconds, nowfun=_steady_now)
        self._is_needed, self._has_run = is_needed, False

    def is_due(self, last_run_at: datetime) -> Any:
        rested = (self.now() - last_run_at).total_seconds() >= RESTING_SECONDS
        if self._has_run and not (rested or self._is_needed()):
            return False, 1.0
        answer = super().is_due(last_run_at)
        self._has_run |= answer[0]
        return answer


def add_scheduler_tasks(app: Celery, scheduler: Scheduler, show_health: Callable[[], None]) -> None:
    def tick(name: str) -> None:
        if scheduler.tick(name):
            show_health()

    for name, seconds in PERIODS.items():
        add_periodic_task(app, name, seconds, partial(tick, name), lambda: scheduler.has_jobs)


def add_periodic_task(
    app: Celery,
    name: str,
    seconds: float,
    run: Callable[[], None],
    is_needed: Callable[[], bool],
) -> None:
    add_task(app, task := f"mlsched.beat.{name}", run)
    schedule = _Resting(seconds, is_needed)
    entry = {"task": task, "schedule": schedule, "options": {"queue": SCHEDULER_QUEUE}}
    app.conf.beat_schedule = {**app.conf.beat_schedule, name: entry}


def run_beat(app: Celery) -> None:
    # The base scheduler keeps no file: a missed tick needs no making up.
    beat.Service(app, max_interval=1, scheduler_cls=beat.Scheduler).start()

"""A node's Celery tasks and its timer. Each task is short, and keeps no state of its own."""

import time
from collections.abc import Callable
from contextlib import suppress

import structlog
from celery import Celery

from mlsched.daemon import celery_app
from mlsched.errors import MlschedError, Unreachable
from mlsched.model.stats import MONITOR_SECONDS

from .agent import NodeAgent

log = structlog.get_logger()


class NodeTasks:
    def __init__(
        self,
        app: Celery,
        queue: str,
        agent: NodeAgent,
        after_monitor: Callable[[], None],
        on_displaced: Callable[[MlschedError], None],
    ) -> None:
        self._app, self._queue, self._agent = app, queue, agent
        self._after_monitor, self._on_displaced = after_monitor, on_displaced
        for name in (celery_app.LAUNCH, celery_app.STOP, celery_app.UPDATE):
            celery_app.add_task(app, name, self._act_on)
        celery_app.add_task(app, celery_app.MONITOR, self._monitor)
        celery_app.add_task(app, celery_app.FETCH_OUTPUT, agent.fetch_output)

    def _act_on(self, job: str, task_keys: list[str]) -> None:
        """Reconcile the named tasks. A message may be late or repeated, so the store decides."""
        with suppress(MlschedError):  # the timer meets the same error, and deals with it
            self._agent.reconcile(task_keys)

    def _monitor(self) -> None:
        with suppress(MlschedError):
            self._agent.monitor()
            self._after_monitor()

    def run_timer(self) -> None:
        """Periodically reconcile all tasks, and queue a measurement of the hardware."""
        while True:
            try:
                self._agent.check_everything()
                with suppress(Exception):  # Celery may be reconnecting; the next tick tries again
                    self._app.send_task(celery_app.MONITOR, queue=self._queue)
            except Unreachable as error:
                log.warning("Redis is away", error=str(error))
            except MlschedError as error:
                self._on_displaced(error)
            time.sleep(MONITOR_SECONDS)

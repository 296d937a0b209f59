"""A node's Celery tasks. Each is short, and none holds anything that the store does not."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import structlog
from celery import Celery

from mlsched.daemon import celery_app
from mlsched.errors import MlschedError, Unreachable
from mlsched.model.pace import MONITOR_SECONDS

from .agent import Agent

log = structlog.get_logger()

_CELERY_SECONDS = 1.5


class NodeTasks:
    def __init__(
        self,
        app: Celery,
        queue: str,
        agent: Agent,
        after_monitor: Callable[[], None],
        on_displaced: Callable[[MlschedError], None],
    ) -> None:
        self._app, self._queue, self._agent = app, queue, agent
        self._after_monitor, self._on_displaced = after_monitor, on_displaced
        self._monitored = threading.Event()
        celery_app.add_task(app, celery_app.LAUNCH, self._reconcile)
        celery_app.add_task(app, celery_app.STOP, self._reconcile)
        celery_app.add_task(app, celery_app.MONITOR, self._monitor)
        celery_app.add_task(app, celery_app.FETCH_OUTPUT, agent.fetch_output)

    def _reconcile(self, *_task_keys: str) -> None:
        """The keys are for people who watch Flower. The store says what is to be done."""
        with suppress(MlschedError):  # the monitoring task meets the same, and deals with it
            self._agent.reconcile()

    def _monitor(self) -> None:
        self._monitored.set()
        try:
            self._agent.monitor()
        except Unreachable as error:
            log.warning("Redis is away", error=str(error))
        except MlschedError as error:
            self._on_displaced(error)
        else:
            self._after_monitor()

    def time_monitoring(self) -> None:
        while True:
            self._monitored.clear()
            with suppress(Exception):  # the task itself says when Redis is away
                self._app.send_task(celery_app.MONITOR, queue=self._queue)
            # Celery may still be reconnecting. The node works without it, and must not fall silent.
            if not self._monitored.wait(timeout=_CELERY_SECONDS):
                self._monitor()
            time.sleep(MONITOR_SECONDS)

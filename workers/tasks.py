"""A node's Celery tasks. Each is short, and none holds anything that the store does not."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from celery import Celery

from mlsched.daemon import celery_app
from mlsched.errors import Unreachable

from .agent import Agent

MONITOR_SECONDS = 2.0


class NodeTasks:
    def __init__(
        self, app: Celery, queue: str, agent: Agent, after_monitor: Callable[[], None]
    ) -> None:
        self._app, self._queue, self._agent = app, queue, agent
        self._after_monitor = after_monitor
        self._monitored = threading.Event()
        celery_app.add_task(app, celery_app.LAUNCH, self._reconcile)
        celery_app.add_task(app, celery_app.STOP, self._reconcile)
        celery_app.add_task(app, celery_app.MONITOR, self._monitor)
        celery_app.add_task(app, celery_app.FETCH_OUTPUT, agent.fetch_output)

    def _reconcile(self, *_task_keys: str) -> None:
        """The keys are for people who watch Flower. The store says what is to be done."""
        with suppress(Unreachable):
            self._agent.reconcile()

    def _monitor(self) -> None:
        try:
            with suppress(Unreachable):
                self._agent.monitor()
                self._after_monitor()
        finally:
            self._monitored.set()

    def time_monitoring(self) -> None:
        """Through the node's own queue, so that a node whose Celery is stuck falls silent."""
        while True:
            self._monitored.clear()
            with suppress(Exception):  # the relay loop already says when Redis is away
                self._app.send_task(celery_app.MONITOR, queue=self._queue)
                self._monitored.wait(timeout=3 * MONITOR_SECONDS)
            time.sleep(MONITOR_SECONDS)

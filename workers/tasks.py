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

#: If Redis answers and Celery runs no task for so many ticks, the node starts afresh.
_STUCK_TICKS = 15


class NodeTasks:
    def __init__(
        self,
        app: Celery,
        queue: str,
        agent: NodeAgent,
        after_monitor: Callable[[], None],
        start_afresh: Callable[[MlschedError], None],
    ) -> None:
        self._app, self._queue, self._agent = app, queue, agent
        self._after_monitor, self._start_afresh = after_monitor, start_afresh
        self._ticks_unmonitored = 0
        for name in (celery_app.LAUNCH, celery_app.STOP, celery_app.UPDATE):
            celery_app.add_task(app, name, self._act_on)
        celery_app.add_task(app, celery_app.MONITOR, self._monitor)
        celery_app.add_task(app, celery_app.FETCH_OUTPUT, agent.fetch_output)
        celery_app.add_task(app, celery_app.ATTACH, agent.attach)

    def _act_on(self, job: str, task_keys: list[str]) -> None:
        """Reconcile the named tasks. A message may be late or repeated, so the store decides."""
        with suppress(MlschedError):  # the timer meets the same error, and deals with it
            self._agent.reconcile(task_keys)

    def _monitor(self) -> None:
        self._ticks_unmonitored = 0
        with suppress(MlschedError):
            self._agent.monitor()
            self._after_monitor()

    def run_timer(self) -> None:
        while True:
            self.tick()
            time.sleep(MONITOR_SECONDS)

    def tick(self) -> None:
        """Reconcile all tasks, and queue a measurement of the hardware."""
        try:
            self._agent.check_everything()
        except Unreachable as error:
            log.warning("Redis is away", error=str(error))
            return
        except MlschedError as error:
            self._start_afresh(error)
            return
        except Exception:  # one task's broken files must not end the node
            log.exception("cannot reconcile")
        self._ticks_unmonitored += 1
        if self._ticks_unmonitored > _STUCK_TICKS:
            self._start_afresh(MlschedError("the Celery worker takes no tasks"))
        with suppress(Exception):  # Celery may be reconnecting; the next tick tries again
            self._app.send_task(celery_app.MONITOR, queue=self._queue)

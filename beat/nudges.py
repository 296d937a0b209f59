"""Celery messages to nodes. A lost one costs time only: nodes also look at the store on a timer."""

from collections.abc import Collection

import structlog
from celery import Celery

from mlsched.core.state import Changes
from mlsched.daemon import celery_app
from mlsched.model import events, ids
from mlsched.store.broker import node_queue
from mlsched.store.inbox import Batch

log = structlog.get_logger()


class Nudges:
    def __init__(self, app: Celery) -> None:
        self._app = app

    def send(self, changes: Changes, batch: Batch, nodes: Collection[str]) -> None:
        task_keys: dict[tuple[str, str], list[str]] = {}
        for (node, key), assignment in changes.assignments.items():
            if assignment and (assignment.stop or assignment.orders or not assignment.started):
                name = celery_app.STOP if assignment.stop else celery_app.LAUNCH
                task_keys.setdefault((node, name), []).append(key)
        for (node, name), keys in task_keys.items():
            self._send(node, name, *keys)
        for event, user, _ in batch.envelopes:
            if (
                isinstance(event, events.OutputRequested)
                and event.node in nodes
                and ids.owns_task(user, event.task)
            ):
                self._send(
                    event.node, celery_app.FETCH_OUTPUT, event.task, event.kind, event.offset
                )

    def _send(self, node: str, name: str, *args: object) -> None:
        try:
            self._app.send_task(name, args, queue=node_queue(node))
        except Exception as error:
            log.warning("nudge not sent", node=node, task=name, error=str(error))

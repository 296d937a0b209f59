"""Celery messages to nodes. A lost one costs time only: nodes also look at the store on a timer."""

from collections.abc import Collection, Iterator

from mlsched.core.state import Changes
from mlsched.daemon import celery_app
from mlsched.model import events, ids
from mlsched.store.broker import Nudge
from mlsched.store.inbox import Batch


def nudges(changes: Changes, batch: Batch, nodes: Collection[str]) -> Iterator[Nudge]:
    task_keys: dict[tuple[str, str], list[str]] = {}
    for (node, key), assignment in changes.assignments.items():
        if assignment and (assignment.stop or assignment.orders or not assignment.started):
            name = celery_app.STOP if assignment.stop else celery_app.LAUNCH
            task_keys.setdefault((node, name), []).append(key)
    for (node, name), keys in task_keys.items():
        yield Nudge(node, name, keys)
    for event, user, _ in batch.envelopes:
        if (
            isinstance(event, events.OutputRequested)
            and event.node in nodes
            and ids.owns_task(user, event.task)
        ):
            yield Nudge(event.node, celery_app.FETCH_OUTPUT, [event.task, event.kind, event.offset])

"""Celery messages to nodes. A lost one costs time only: nodes also look at the store on a timer."""

from collections.abc import Iterator

from mlsched.core.state import Changes, ClusterState
from mlsched.daemon import celery_app
from mlsched.model import events, ids
from mlsched.store.broker import Nudge
from mlsched.store.inbox import Batch


def nudges(changes: Changes, batch: Batch, state: ClusterState) -> Iterator[Nudge]:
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
            and event.node in state.ledgers
            and ids.owns_task(user, event.task)
        ):
            yield Nudge(event.node, celery_app.FETCH_OUTPUT, [event.task, event.kind, event.offset])
        if isinstance(event, events.FoldersRequested) and event.node in state.ledgers:
            in_use = {job.folder for job in state.jobs.values()} if event.delete else set()
            delete = [name for name in event.delete if name not in in_use] if event.delete else None
            yield Nudge(event.node, celery_app.JOB_FOLDERS, [user, event.token, delete])

"""The Celery tasks that the scheduler sends to nodes. A node's timer makes up for a lost one."""

from collections import defaultdict

from mlsched.daemon import celery_app
from mlsched.daemon.celery_app import Outbox
from mlsched.model import events, ids
from mlsched.model.assignment import Assignment
from mlsched.scheduling.state import Changes, ClusterState
from mlsched.store.broker import node_queue
from mlsched.store.inbox import Batch


def _task_for(assignment: Assignment) -> str | None:
    if assignment.stop:
        return celery_app.STOP
    if not assignment.started:
        return celery_app.LAUNCH
    is_awaited = assignment.spec.persistent or assignment.suspension != assignment.notes.suspension
    return celery_app.UPDATE if is_awaited or assignment.signals else None


def send_assignments(outbox: Outbox, changes: Changes) -> None:
    """One message for each job and node."""
    task_keys: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    for (node, key), assignment in changes.assignments.items():
        if assignment and (name := _task_for(assignment)):
            task_keys[name, node, ids.split_task_key(key)[0]].append(key)
    for (name, node, job), keys in task_keys.items():
        outbox.send_task(name, node_queue(node), job, keys)


def forward_requests(outbox: Outbox, batch: Batch, state: ClusterState) -> None:
    """Users may not write to a node's queue, so they ask the scheduler."""
    for event, user, _ in batch.envelopes:
        match event:
            case events.OutputRequested(node, task, kind, offset) if node in state.node_infos:
                if ids.owns_task(user, task):
                    outbox.send_task(celery_app.FETCH_OUTPUT, node_queue(node), task, kind, offset)
            case events.FoldersRequested(node, token, names) if node in state.node_infos:
                in_use = {job.folder for job in state.jobs.values()} if names else set()
                delete = [name for name in names if name not in in_use] if names else None
                outbox.send_task(celery_app.JOB_FOLDERS, node_queue(node), user, token, delete)
            case events.AttachRequested(node, task, token) if node in state.node_infos:
                if ids.owns_task(user, task):
                    outbox.send_task(celery_app.ATTACH, node_queue(node), task, token)

"""What each event does to the cluster's state."""

from mlsched.core import lifecycle
from mlsched.core.ledger import Ledger
from mlsched.core.state import ClusterState
from mlsched.errors import BadInput
from mlsched.model import events, ids
from mlsched.model.job import Job, Reason, State, Task
from mlsched.model.node import Node, NodeState
from mlsched.model.spec import JobSpec, validate
from mlsched.predict.progress import absorb


def apply(state: ClusterState, envelope: events.Envelope) -> Job | None:
    """Apply one event. Return the job that it put in the queue, if any, to be ranked."""
    event, sender, at = envelope
    match event:
        case events.Submitted() | events.SubmittedUnreadable():
            return _submit(state, event, sender, at)
        case events.CancelRequested():
            _cancel(state, event.job, sender, at)
        case events.TaskStarted() | events.TaskEnded() | events.Reported():
            return _task_event(state, event, sender, at)
        case events.NodeJoined() | events.NodeMeasured() | events.NodeLeft():
            _node_event(state, event, sender, at)
        case events.NodeRetired(node):
            if node in state.ledgers and not state.ledgers[node].holdings:
                del state.ledgers[node]
                state.changes.nodes[node] = None
        case events.Paused(seconds):
            state.paused_until = at + seconds
    return None


def as_job(event: events.Submitted | events.SubmittedUnreadable, user: str, at: float) -> Job:
    """The record with which a submission starts."""
    unreadable = JobSpec(command=(), name="?", family="?", cwd="")
    spec = event.spec if isinstance(event, events.Submitted) else unreadable
    return Job(ids.job_id(user, event.number), user, event.number, spec, at, State.QUEUED)


def _submit(
    state: ClusterState, event: events.Submitted | events.SubmittedUnreadable, user: str, at: float
) -> Job | None:
    if event.number <= state.last_numbers.get(user, 0):
        return None
    state.last_numbers[user] = state.changes.last_numbers[user] = event.number
    job = as_job(event, user, at)
    try:
        if isinstance(event, events.SubmittedUnreadable):
            raise BadInput(event.problem)
        validate(job.spec)
    except BadInput as error:
        lifecycle.finish(state, job, Reason.REJECTED, at, str(error))
        return None
    lifecycle.admit(state, job)
    return job


def _cancel(state: ClusterState, job_id: str, user: str, at: float) -> None:
    job = state.jobs.get(job_id)
    if job is None or job.user != user:
        return
    if job.state is State.QUEUED:
        lifecycle.finish(state, job, Reason.CANCELLED, at)
    else:
        lifecycle.request_stop(state, job, Reason.CANCELLED)


def _live_task(state: ClusterState, key: str, node: str) -> tuple[Job, Task] | None:
    """The task that `node` may speak for under `key`. Events of earlier attempts find none."""
    if node not in state.ledgers or key not in state.ledgers[node].holdings:
        return None
    job_id, _, index = ids.split_task_key(key)
    job = state.jobs[job_id]
    return job, job.attempts[-1].tasks[index]


def _task_event(
    state: ClusterState,
    event: events.TaskStarted | events.TaskEnded | events.Reported,
    node: str,
    at: float,
) -> Job | None:
    if not (found := _live_task(state, event.task, node)):
        return None
    job, task = found
    if isinstance(event, events.TaskEnded):
        lifecycle.task_ended(state, job, task, event.outcome, at - max(0, event.seconds_ago))
        return job if job.state is State.QUEUED else None
    if isinstance(event, events.TaskStarted):
        if task.site is None:
            lifecycle.task_started(state, job, task, event.site, at - max(0, event.seconds_ago))
    elif event.offset > task.metrics_offset:
        task.metrics_offset = event.offset
        state.touch_job(job)
        if verdict := absorb(job, job.attempts[-1], event.samples):
            lifecycle.request_stop(state, job, verdict)
    return None


def _node_event(
    state: ClusterState,
    event: events.NodeJoined | events.NodeMeasured | events.NodeLeft,
    name: str,
    at: float,
) -> None:
    ledger = state.ledgers.get(name)
    if isinstance(event, events.NodeJoined):
        if event.spec.name != name:
            return
        ledger = state.ledgers.setdefault(name, Ledger(Node(event.spec, NodeState.UP, at)))
        ledger.node.spec = event.spec
    if ledger is None:
        return
    ledger.node.seen_at = at
    if isinstance(event, events.NodeLeft):
        ledger.node.state = NodeState.DOWN
    else:
        ledger.node.state, ledger.node.reading = NodeState.UP, event.reading
    state.touch_node(ledger)

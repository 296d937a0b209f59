"""What each event does to the cluster's state."""

from mlsched.core import lifecycle, load, nodes
from mlsched.core.state import ClusterState
from mlsched.errors import BadInput
from mlsched.model import events, ids
from mlsched.model.family import Family
from mlsched.model.job import Job, Reason, State
from mlsched.model.members import Member
from mlsched.model.spec import JobSpec, validate
from mlsched.predict import stopping
from mlsched.predict.progress import absorb

_NO_RULE = ("never", None)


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
            nodes.hear(state, event, sender, at)
        case events.NodeDrained(node, reason):
            nodes.set_drained(state, node, reason)
        case events.NodeForgotten(node):
            nodes.forget(state, node, at)
        case events.MemberChanged(name, None):
            state.roster.members.pop(name, None)
        case events.MemberChanged(name, Member() as member):
            state.roster.members[name] = member
            state.roster.shared |= member.is_person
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
    if not (tally := state.tally(user)).take(event.number):
        return None
    job = as_job(event, user, at)
    try:
        if isinstance(event, events.SubmittedUnreadable):
            raise BadInput(event.problem)
        validate(job.spec)
        if tally.unfinished >= state.settings.queue_limit:
            raise BadInput(
                f"{user} has {tally.unfinished} unfinished jobs, which is the queue_limit"
            )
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


def _task_event(
    state: ClusterState,
    event: events.TaskStarted | events.TaskEnded | events.Reported,
    node: str,
    at: float,
) -> Job | None:
    ledger = state.ledgers.get(node)
    if ledger and isinstance(event, events.TaskEnded) and event.task in ledger.node.stale:
        nodes.stale_task_ended(state, ledger, event, at - max(0, event.seconds_ago))
    if not (ledger and (found := state.live_task(event.task, node))):
        return None
    job, task = found
    if isinstance(event, events.TaskEnded):
        if event.outcome.reason is Reason.DECLINED and event.outcome.message:
            nodes.note_launch(state, ledger, event.outcome.message, at)
        lifecycle.task_ended(state, job, task, event.outcome, at - max(0, event.seconds_ago))
        return job if job.state is State.QUEUED else None
    if isinstance(event, events.TaskStarted):
        if task.site is None:
            nodes.note_launch(state, ledger, None, at)
            lifecycle.task_started(state, job, task, event.site, at - max(0, event.seconds_ago))
    elif event.offset > task.metrics_offset:
        task.metrics_offset = event.offset
        _hear_reports(state, job, event.samples, at)
    return None


def _hear_reports(state: ClusterState, job: Job, samples: list[events.Sample], at: float) -> None:
    spec, attempt = job.spec, job.attempts[-1]
    absorb(job, attempt, samples)
    state.touch_job(job)
    state.reviews.ask(job.id)
    if attempt.stop not in (None, Reason.PREEMPTED) or (spec.stop, spec.under_load) == _NO_RULE:
        return
    family = state.families.get(job.family, Family())
    verdict = stopping.verdict(spec.stop, job, samples, family)
    if verdict is None and spec.under_load and load.is_overloaded(state, job, at):
        verdict = stopping.verdict(spec.under_load, job, samples, family)
        attempt.stopped_for_load = verdict is not None
    if verdict:
        lifecycle.request_stop(state, job, verdict)

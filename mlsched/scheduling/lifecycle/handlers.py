"""What each event does to the cluster's state."""

from msgspec.structs import replace

from mlsched.model import events, ids
from mlsched.model.cache import CacheProfile
from mlsched.model.family import Family
from mlsched.model.job import Attempt, Job, Reason
from mlsched.model.members import Member
from mlsched.model.shares import Quota
from mlsched.registry import PROFILERS
from mlsched.scheduling.lifecycle import (
    assignments,
    bookings,
    early_stops,
    gangs,
    history,
    node_health,
    quarantine,
    scaling,
    suspension,
    sweeps,
    transitions,
    user_requests,
)
from mlsched.scheduling.predict import speed, stopping
from mlsched.scheduling.predict.progress import absorb, note_names
from mlsched.scheduling.state import ClusterState


def apply(state: ClusterState, envelope: events.Envelope) -> list[Job]:
    """Apply one event. Return the jobs that it put in the queue, to be ranked."""
    event, sender, at = envelope
    match event:
        case events.Submitted() | events.SubmittedUnreadable():
            return user_requests.take(state, event, sender, at)
        case events.CancelRequested():
            user_requests.cancel(state, event, sender, at)
        case events.RequeueRequested():
            user_requests.requeue(state, event, sender)
        case events.Revived():
            return user_requests.revive(state, event)
        case events.SignalRequested():
            user_requests.signal(state, event, sender)
        case events.Amended():
            user_requests.amend(state, event, sender, at)
        case events.Configured():
            user_requests.configure(state, event, sender)
        case (
            events.TaskReady()
            | events.TaskStarted()
            | events.TaskEnded()
            | events.TaskNoted()
            | events.Reported()
            | events.Profiled()
        ):
            requeued = _task_event(state, event, sender, at)
            return [requeued] if requeued else []
        case events.NodeJoined() | events.NodeMeasured() | events.NodeLeft():
            node_health.handle_event(state, event, sender, at)
        case events.NodeDrained(node, reason):
            node_health.set_drained(state, node, reason)
        case events.NodesBooked():
            bookings.add(state, event)
        case events.BookingCancelled(booking):
            bookings.cancel(state, booking)
        case events.NodeForgotten(node):
            node_health.forget(state, node, at)
        case events.MemberChanged(name, None):
            state.roster.members.pop(name, None)
        case events.MemberChanged(name, Member() as member):
            state.roster.members[name] = member
            state.roster.shared |= member.is_person
        case events.QuotaChanged(user, None):
            state.roster.quotas.pop(user, None)
        case events.QuotaChanged(user, Quota() as quota):
            state.roster.quotas[user] = quota
        case events.Paused(seconds):
            state.paused_until = at + seconds
    return []


def _task_event(state: ClusterState, event: events.TaskEvent, node: str, at: float) -> Job | None:
    node_info = state.node_infos.get(node)
    if node_info and isinstance(event, events.TaskEnded) and event.task in node_info.node.stale:
        node_health.stale_task_ended(state, node_info, event, at - max(0, event.seconds_ago))
    if not (node_info and (found := state.live_task(event.task, node))):
        return None
    job, task = found
    if isinstance(event, events.TaskEnded):
        if event.outcome.reason is Reason.DECLINED and event.outcome.message:
            node_health.note_launch(state, node_info, event.outcome.message, at)
        if task.allocation.trial and event.outcome.reason is None:
            _end_trial(state, job, events.Profiled(task.key, CacheProfile()), at)
        quarantine.note_end(state, node_info, job, task, event.outcome, at)
        transitions.task_ended(state, job, task, event.outcome, at - max(0, event.seconds_ago))
    elif isinstance(event, events.TaskReady):
        gangs.task_ready(state, job, task)
    elif isinstance(event, events.TaskNoted):
        if job.spec.persistent and event.notes.announcement:
            scaling.handle_announcement(state, job, task, event.notes.announcement)
        early_stops.handle_notes(state, job, task, event.notes)
        if job.spec.is_resizable and event.notes.worker_counts:
            _limit_workers(state, job, event.notes.worker_counts)
    elif isinstance(event, events.Profiled):
        if task.allocation.trial:
            _end_trial(state, job, event, at)
    elif isinstance(event, events.TaskStarted):
        if task.site is None:
            node_health.note_launch(state, node_info, None, at)
            transitions.task_started(state, job, task, event.site, at - max(0, event.seconds_ago))
    elif event.offset > task.metrics_offset:
        task.metrics_offset = event.offset
        if _speaks_for_job(job.attempts[-1], ids.split_task_key(task.key)[2], event.samples):
            _handle_reports(state, job, event.samples, at)
            note_names(job, event)
    suspension.follow(state, job, at)
    return job if job.state.is_waiting else None


def _limit_workers(state: ClusterState, job: Job, counts: tuple[int, ...]) -> None:
    """Keep a job to the sizes at which it trains alike. At another, it waits to be stopped."""
    spec = job.spec
    allowed = (count for count in counts if spec.allows(spec.shape._replace(workers=count)))
    job.spec = replace(spec, worker_counts=tuple(sorted({spec.least.workers, *allowed})))
    if not (family := state.families.get(job.family, Family())).starts_small:
        history.store(state, job.family, replace(family, starts_small=True))
    if not (job.spec.takes_workers(spec.workers) or job.attempts[-1].stop):
        transitions.request_stop(state, job, Reason.RESIZED)


def _end_trial(state: ClusterState, job: Job, event: events.Profiled, at: float) -> None:
    """Give the profile to every profiler, as the placement may have changed during the trial."""
    for profiled in PROFILERS.values():
        assignments.assign(state, job, profiled(state, job, event, at))


def _speaks_for_job(attempt: Attempt, task: int, samples: list[events.Sample]) -> bool:
    """Whether this task's reports count: task 0 if it gives the metric, else the first to do so."""
    # The stages of a pipeline that have no loss give a placeholder.
    values = (value for sample in samples for value in (sample.training, sample.validation))
    if any(value not in (None, 0, -1, "nan") for value in values) and (
        task == 0 or attempt.reporter is None
    ):
        attempt.reporter = task
    return bool(samples) and task == (attempt.reporter or 0)


def _handle_reports(state: ClusterState, job: Job, samples: list[events.Sample], at: float) -> None:
    spec, attempt = job.spec, job.attempts[-1]
    if asleep := attempt.suspended_before:
        samples = [replace(sample, seconds=sample.seconds - asleep) for sample in samples]
    stoppable = attempt.stop in (None, Reason.PREEMPTED, Reason.RESIZED)
    halved = None
    if stoppable and spec.stop == "halving" and (array := state.array_of(job)):
        halved = sweeps.absorb_and_judge(state, job, array, samples, at)
    else:
        absorb(job, attempt, samples)
    state.touch_job(job)
    if state.budget.rankings:
        state.rankings.ask(job.id)
    family = state.families.get(job.family, Family())
    has_choices = spec.worker_range or (spec.gpus and len(state.gpu_types) > 1)
    if has_choices and (learned := speed.observe(job, samples, family)) != family:
        history.store(state, job.family, learned)
    if not stoppable or not spec.has_rule:
        return
    verdict = halved or stopping.verdict(spec.stop, job, samples, family)
    if verdict is None and spec.under_load and early_stops.is_overloaded(state, job, at):
        verdict = stopping.verdict(spec.under_load, job, samples, family)
        attempt.stopped_for_load |= verdict is not None
    early_stops.act(state, job, verdict)

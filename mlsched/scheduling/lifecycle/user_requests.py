"""What users ask for: to submit, cancel, hold, release, requeue, signal or change jobs."""

import re

from msgspec.structs import replace

from mlsched.errors import BadInput
from mlsched.model import events, ids
from mlsched.model.job import Job, Reason, State
from mlsched.model.spec import MAX_SPEC_BYTES
from mlsched.model.submission import Submission, as_job, expand, first_record
from mlsched.scheduling.lifecycle import (
    assignments,
    dependencies,
    idleness,
    suspension,
    transitions,
)
from mlsched.scheduling.queue import LiveArray
from mlsched.scheduling.resources.fit import booking_in_the_way
from mlsched.scheduling.state import ClusterState
from mlsched.spec.validation import validate

_AMENDED = ("urgency", "deadline_at", "time_seconds", "name")
_SIGNALS_KEPT = 15


def take(state: ClusterState, event: Submission, user: str, at: float) -> list[Job]:
    """Queue or reject a submission, and return the jobs that need a priority."""
    if not state.counter(user).take(event.number):
        return []
    job = as_job(event, user, at)
    try:
        if isinstance(event, events.SubmittedUnreadable):
            raise BadInput(event.problem)
        ends = _check(state, job, event.earlier)
    except BadInput as error:
        # An array that is refused leaves one record, under its own id.
        job.spec = replace(job.spec, expands=None, element=None)
        transitions.finish(state, job, Reason.REJECTED, at, str(error))
        return []
    if array := job.spec.expands:
        record = state.changes.arrays[job.id] = first_record(job.spec, array)
        state.arrays[job.id] = LiveArray(record)
    for each in (jobs := expand(job)):
        each.awaits = dependencies.awaited(each, ends)
        for outputs in each.spec.earlier:
            dependencies.follow_outputs(state, each, outputs.storage)
        transitions.admit(state, each)
    transitions.release_dependants(state, {e: end for e, end in ends.items() if end.finished}, at)
    for earlier in job.spec.conditions:
        dependencies.release_on_start(state, earlier)
    return [each for each in jobs if not each.state.finished]


def _check(state: ClusterState, job: Job, stored: dict[str, State]) -> dict[str, State]:
    """Validate a submission, and return the states of its dependencies."""
    validate(job.spec)
    for own in filter(None, (job.spec.resumes_from, job.spec.repeats)):
        if not re.fullmatch(re.escape(job.user) + r"-[0-9]{1,15}", own):
            raise BadInput("a job can repeat or resume only one of its owner's")
    ends = {}
    for earlier in job.spec.after:
        if ids.array_of(earlier) == job.id or not (
            end := known_state(state, earlier) or stored.get(earlier)
        ):
            raise BadInput(f"--after {earlier}: there is no such job before it")
        ends[earlier] = end
    for earlier in job.spec.counterparts:
        if end := known_state(state, earlier) or stored.get(earlier):
            ends[earlier] = end
    unfinished, limit = state.counter(job.user).unfinished, state.settings.queue_limit
    if unfinished + job.spec.job_count > limit:
        raise BadInput(f"{job.user} has {unfinished} unfinished jobs; the queue_limit is {limit}")
    return ends


def known_state(state: ClusterState, job_id: str) -> State | None:
    """None for a job or array that ended before the last commit, or that does not exist."""
    if known := state.jobs.get(job_id) or state.changes.jobs.get(job_id):
        return known.state
    live = state.arrays.get(job_id)
    if record := live.record if live else state.changes.arrays.get(job_id):
        return transitions.array_state(record)
    return None


def _own(state: ClusterState, given_id: str, user: str) -> list[Job]:
    if array := state.arrays.get(given_id):
        return [job for job in array.unfinished.values() if job.user == user]
    return [job] if (job := state.jobs.get(given_id)) and job.user == user else []


def cancel(state: ClusterState, event: events.CancelRequested, user: str, at: float) -> None:
    jobs = _own(state, event.job, user)
    if jobs and (array := state.arrays.get(event.job)):
        state.changes.arrays[event.job] = array.record
    for job in reversed(jobs):
        job.cancelled_by = event.uid
        if job.state is State.QUEUED:
            transitions.finish(state, job, Reason.CANCELLED, at)
        elif job.attempt:
            transitions.request_stop(state, job, Reason.CANCELLED)


def requeue(state: ClusterState, event: events.RequeueRequested, user: str) -> None:
    for job in _own(state, event.job, user):
        nodes = (
            (state.node_infos.get(t.allocation.node) for t in job.attempt.tasks)
            if job.attempt
            else ()
        )
        # A node of the first release could not read such an order.
        if job.attempt and job.spec.may_requeue and all(n and n.node.spec.revision for n in nodes):
            transitions.request_stop(state, job, Reason.REQUEUED)
            job.held = job.held or (event.hold and job.attempt.stop is Reason.REQUEUED)
            state.touch_job(job)


def revive(state: ClusterState, event: events.Revived) -> list[Job]:
    """Put finished jobs of one submission back in the queue, under their old ids."""
    for job in event.jobs:
        job.state, job.awaits, job.retries_used = State.QUEUED, [], 0
        job.reason = job.message = job.exit_code = job.finished_at = job.cancelled_by = None
        if event.array:
            array = state.arrays.setdefault(ids.array_of(job.id), LiveArray(event.array))
            array.record.finished_at, array.record.has_failures = None, event.array.has_failures
            state.changes.arrays[ids.array_of(job.id)] = array.record
        transitions.admit(state, job)
    return event.jobs


def signal(state: ClusterState, event: events.SignalRequested, user: str) -> None:
    for job in _own(state, event.job, user):
        if attempt := job.attempt:
            kept = list(attempt.signals.items())[-_SIGNALS_KEPT:]
            attempt.signals = dict([*kept, (max(attempt.signals, default=0) + 1, event.signal)])
            state.touch_job(job)
            assignments.assign(state, job, attempt.tasks)


def amend(state: ClusterState, event: events.Amended, user: str, at: float) -> None:
    given = {name: getattr(event, name) for name in _AMENDED}
    fields = {name: value or None for name, value in given.items() if value is not None}
    nodes = {name: state.node_infos[name].node for name in state.booked}
    for job in _own(state, event.job, user):
        if "time_seconds" in fields and booking_in_the_way(job, fields["time_seconds"], nodes, at):
            continue
        if fields:
            job.spec = replace(job.spec, **fields)
            state.queue.refile(job)
        if job.attempt and "time_seconds" in fields:
            assignments.assign(state, job, job.attempt.tasks)
        if event.wakes or event.held is False:
            idleness.owner_returned(state, job)
        if event.held is not None:
            job.is_set_aside = job.is_dormant = False  # its owner has taken over
        is_concerned = job.state.is_waiting or event.pauses or job.held
        if event.held is not None and event.held != job.held and is_concerned:
            _hold(state, job, event.held, at)
        state.rankings.ask(job.id)
        state.touch_job(job)


def _hold(state: ClusterState, job: Job, held: bool, at: float) -> None:
    job.held = held
    if not job.state.is_waiting:
        suspension.follow(state, job, at)
    elif held and job.attempt:
        state.queue.remove(job)  # it keeps its place under its array's limit
    elif held:
        state.withdraw(job)
    elif not (job.awaits or job.not_before):
        state.enqueue(job)


def configure(state: ClusterState, event: events.Configured, user: str) -> None:
    job = state.jobs.get(event.job)
    if not (job and job.user == user and job.spec.driver):
        return
    config = job.spec.config | event.changes
    is_as_expected = event.expected.items() <= job.spec.config.items()
    if is_as_expected and sum(map(len, (*config, *config.values()))) <= MAX_SPEC_BYTES:
        job.spec = replace(job.spec, config=config)
        state.touch_job(job)
        if job.attempt:
            assignments.assign(state, job, job.attempt.tasks)

"""Taking in a submission, which may stand for a whole array."""

import re

from msgspec.structs import replace

from mlsched.core import lifecycle
from mlsched.core.arrays import LiveArray
from mlsched.core.state import ClusterState
from mlsched.errors import BadInput
from mlsched.model import events, ids
from mlsched.model.job import Job, Reason, State
from mlsched.model.submission import Submission, as_job, expand, first_record
from mlsched.model.validation import validate


def take(state: ClusterState, event: Submission, user: str, at: float) -> list[Job]:
    """Returns the jobs that are to be ranked."""
    if not state.tally(user).take(event.number):
        return []
    job = as_job(event, user, at)
    try:
        if isinstance(event, events.SubmittedUnreadable):
            raise BadInput(event.problem)
        ends = _check(state, job)
    except BadInput as error:
        # An array that is refused leaves one record, under its own id.
        job.spec = replace(job.spec, expands=None, element=None)
        lifecycle.finish(state, job, Reason.REJECTED, at, str(error))
        return []
    job.awaits = list(ends)
    if array := job.spec.expands:
        record = state.changes.arrays[job.id] = first_record(job.spec, array)
        state.arrays[job.id] = LiveArray(record)
    for each in (jobs := expand(job)):
        lifecycle.admit(state, each)
    lifecycle.release_dependants(state, {e: end for e, end in ends.items() if end.finished}, at)
    return [each for each in jobs if not each.state.finished]


def _check(state: ClusterState, job: Job) -> dict[str, State]:
    """Returns the states of the jobs that it comes after."""
    validate(job.spec)
    for own in filter(None, (job.spec.resumes_from, job.spec.repeats)):
        if not re.fullmatch(re.escape(job.user) + r"-[0-9]{1,15}", own):
            raise BadInput("a job can repeat or resume only one of its owner's")
    ends = {}
    for earlier in job.spec.after:
        if ids.array_of(earlier) == job.id or not (end := _state_of(state, earlier)):
            raise BadInput(f"--after {earlier}: there is no such job before it")
        ends[earlier] = end
    unfinished, limit = state.tally(job.user).unfinished, state.settings.queue_limit
    if unfinished + job.spec.job_count > limit:
        raise BadInput(f"{job.user} has {unfinished} unfinished jobs; the queue_limit is {limit}")
    return ends


def _state_of(state: ClusterState, job_id: str) -> State | None:
    if known := state.jobs.get(job_id) or state.changes.jobs.get(job_id):
        return known.state
    live = state.arrays.get(job_id)
    if record := live.record if live else state.changes.arrays.get(job_id):
        return lifecycle.array_state(record)
    return state.look_up(job_id)

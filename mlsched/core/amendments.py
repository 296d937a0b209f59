"""What an owner may do to jobs that are already in: cancel, hold, release and change them."""

from msgspec.structs import replace

from mlsched.core import lifecycle
from mlsched.core.state import ClusterState
from mlsched.model import events
from mlsched.model.job import Job, Reason, State


def _own(state: ClusterState, given_id: str, user: str) -> list[Job]:
    if array := state.arrays.get(given_id):
        return [job for job in array.unfinished.values() if job.user == user]
    return [job] if (job := state.jobs.get(given_id)) and job.user == user else []


def cancel(state: ClusterState, given_id: str, user: str, at: float) -> None:
    jobs = _own(state, given_id, user)
    if jobs and (array := state.arrays.get(given_id)):
        state.changes.arrays[given_id] = array.record
    for job in reversed(jobs):
        if job.state is State.QUEUED:
            lifecycle.finish(state, job, Reason.CANCELLED, at)
        elif job.attempt:
            lifecycle.request_stop(state, job, Reason.CANCELLED)


def amend(state: ClusterState, event: events.Amended, user: str) -> None:
    given = {"urgency": event.urgency, "deadline_at": event.deadline_at}
    fields = {name: value or None for name, value in given.items() if value is not None}
    for job in _own(state, event.job, user):
        if fields:
            job.spec = replace(job.spec, **fields)
            state.queue.refile(job)
        if event.held is not None and event.held != job.held and job.state is State.QUEUED:
            job.held = event.held
            if job.held:
                state.withdraw(job)
            elif not (job.awaits or job.not_before):
                state.enqueue(job)
        state.reviews.ask(job.id)
        state.touch_job(job)

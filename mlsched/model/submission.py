"""The records with which a submission starts. Clients make the same ones while it is unread."""

from msgspec.structs import replace

from mlsched.model import arrays, events, ids
from mlsched.model.arrays import ArrayRecord
from mlsched.model.job import Job, State
from mlsched.model.spec import JobSpec

Submission = events.Submitted | events.SubmittedUnreadable


def as_job(event: Submission, user: str, at: float) -> Job:
    """The record with which a submission starts."""
    unreadable = JobSpec(command=(), name="?", family="?", cwd="")
    spec = event.spec if isinstance(event, events.Submitted) else unreadable
    job_id = ids.job_id(user, event.number)
    return Job(job_id, user, event.number, spec, at, State.QUEUED, held=spec.hold)


def expand(whole: Job, only: int | None = None) -> list[Job]:
    """The jobs of an array, or that with one index; any other job stands for itself."""
    if not (array := whole.spec.expands):
        return [whole]
    spec, user, number, at = whole.spec, whole.user, whole.number, whole.submitted_at
    return [
        Job(
            ids.element_id(whole.id, element.index),
            user,
            number,
            replace(spec, expands=None, element=element, name=element.fill(spec.name)[:200]),
            at,
            State.QUEUED,
            held=whole.held,
            awaits=list(whole.awaits),
        )
        for element in arrays.elements(array, only)
    ]


def first_record(spec: JobSpec, array: arrays.Array) -> ArrayRecord:
    return ArrayRecord(spec.name, array.indices, array.rerun_of)

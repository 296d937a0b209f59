"""Turning a submission into job records, and counting each user's submissions."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from mlsched.model import arrays, events, ids
from mlsched.model.arrays import ArrayRecord
from mlsched.model.job import Job, State
from mlsched.model.spec import MOST_EARLIER, JobSpec, Outputs

Submission = events.Submitted | events.SubmittedUnreadable
_GAPS_KEPT = 100


def as_job(event: Submission, user: str, at: float) -> Job:
    """The initial record for a submission, before any array is expanded."""
    unreadable = JobSpec(command=(), name="?", family="?", cwd="")
    spec = event.spec if isinstance(event, events.Submitted) else unreadable
    job_id = ids.job_id(user, event.number)
    job = Job(job_id, user, event.number, spec, at, State.QUEUED, held=spec.hold)
    job.not_before = spec.begin_at
    if isinstance(event, events.Submitted) and event.slurm_id:
        job.slurm_ids = (event.slurm_id, event.slurm_id)
    return job


def expand(whole: Job, only: int | None = None) -> list[Job]:
    """The jobs of an array, or only the one with index `only`. A plain job expands to itself."""
    spec, jobs = whole.spec, [whole]
    if array := spec.expands:
        first = whole.slurm_ids and whole.slurm_id
        places = {index: place for place, index in enumerate(array.indices, start=1)}
        jobs = [
            Job(
                ids.element_id(whole.id, element.index),
                whole.user,
                whole.number,
                replace(spec, expands=None, element=element, name=element.fill(spec.name)[:200]),
                whole.submitted_at,
                State.QUEUED,
                held=whole.held,
                not_before=whole.not_before,
                slurm_ids=(first, first + places[element.index]) if first else None,
            )
            for element in arrays.elements(array, only)
        ]
    for job in jobs if spec.storages else ():
        found = (spec.storages.get(f"{job.serial[2]}.{task}") for task in range(spec.task_count))
        job.task_storage = {task: storage for task, storage in enumerate(found) if storage}
        job.storage, job.spec = job.task_storage.pop(0, None), replace(job.spec, storages={})
    return jobs


def outputs_of(jobs: Collection[Job], user: str) -> tuple[Outputs, ...]:
    """Where these jobs leave their files, for a job of `user` that comes after them."""
    found = (
        Outputs(
            job.folder + ".*" * bool(job.spec.expands),
            job.spec.tree.subfolder if job.spec.tree else job.spec.cwd,
            job.storage if job.spec.tree and job.user == user and not job.spec.expands else None,
        )
        for job in (jobs if len(jobs) <= MOST_EARLIER else ())
    )
    return tuple(dict.fromkeys(found))


def first_record(spec: JobSpec, array: arrays.Array) -> ArrayRecord:
    return ArrayRecord(spec.name, array.indices, array.rerun_of)


class JobCounter(Struct):
    highest: int = 0
    #: Ranges below `highest`, ends included, that have not been seen.
    gaps: list[tuple[int, int]] = []
    unfinished: int = 0

    def take(self, number: int) -> bool:
        """Note a number. False if it was seen before."""
        if number > self.highest:
            around, self.highest = (self.highest + 1, number), number
        elif gap := next((g for g in self.gaps if g[0] <= number <= g[1]), None):
            self.gaps.remove(around := gap)
        else:
            return False
        rest = ((around[0], number - 1), (number + 1, around[1]))
        self.gaps = [*self.gaps, *(gap for gap in rest if gap[0] <= gap[1])][-_GAPS_KEPT:]
        return True

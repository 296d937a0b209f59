"""An array that has unfinished jobs, and the cap on how many of them are let into the queue."""

from mlsched.model.arrays import ArrayRecord
from mlsched.model.job import Job


class LiveArray:
    def __init__(self, record: ArrayRecord) -> None:
        self.record = record
        self.unfinished: dict[str, Job] = {}
        #: Under a cap: the jobs that have a place, running or not, and those that wait for one.
        self._placed: set[str] = set()
        self._parked: dict[str, Job] = {}

    def is_parked(self, job: Job) -> bool:
        return job.id in self._parked

    def enter(self, job: Job) -> bool:
        """Give it a place, or else park it until there is one."""
        limit = job.spec.element and job.spec.element.limit
        if limit and not job.attempt and job.id not in self._placed and len(self._placed) >= limit:
            self._parked[job.id] = job
            return False
        self._placed.add(job.id)
        return True

    def leave(self, job: Job) -> Job | None:
        """Returns the job that is to enter in its place."""
        self._parked.pop(job.id, None)
        if job.id not in self._placed:
            return None
        self._placed.remove(job.id)
        return self._parked.pop(next(iter(self._parked))) if self._parked else None

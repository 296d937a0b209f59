"""Which queued jobs fit if every elastic job is at its smallest size."""

from collections.abc import Iterator

from mlsched.model.job import Allocation, Job, Reason
from mlsched.scheduling.passes.order import Order
from mlsched.scheduling.passes.reservation import could_run, is_overdue, is_safely_preemptible
from mlsched.scheduling.resources import placing
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.placing import Placement
from mlsched.scheduling.view import View


def trim(job: Job, capacity: Capacity) -> None:
    """Release from `capacity` whatever a running job holds beyond its smallest size."""
    spec, least = job.spec, job.spec.least
    for index, task in enumerate(job.attempts[-1].tasks):
        kept = index < least.workers or 0 <= index - spec.workers < least.servers
        if not kept and task.outcome is None:
            capacity.release(task.key, task.allocation.node)


def is_between_sizes(job: Job) -> bool:
    return bool(job.attempts) and job.attempts[-1].stop is Reason.RESIZED


class Admission:
    def __init__(
        self, view: View, placement: Placement, reserves: bool, passed_over: set[str]
    ) -> None:
        self._view, self._placement = view, placement
        self._reserves, self._passed_over = reserves, passed_over
        #: The jobs that stopped to be resized. They come first.
        self.overdue = [
            j for j in view.elastic() if is_between_sizes(j) and (j.attempt or j.job_class)
        ]
        #: The jobs admitted while a job that could hold the reservation did not fit.
        self.backfilled: set[str] = set()

    def admit(self, floor: Capacity, order: Order) -> Iterator[tuple[Job, tuple[Allocation, ...]]]:
        view, closed = self._view, set[str]()
        for job in self.overdue:
            if found := self._fit(job, floor):
                yield job, found
        heads = view.first_of_each_class() if self._reserves else []
        blocked = any(is_overdue(job, view) and self._is_blocked(job, floor) for job in heads)
        for job_class, job in order.waiting(closed):
            if not floor.free_cores or view.is_full(floor):
                return
            if job.id in self._passed_over and job.spec.is_elastic:
                return  # the pass may preempt for it, and a later job must not get that place
            if job.spec.is_elastic and is_between_sizes(job):
                continue
            if job.spec.is_elastic and blocked and not is_safely_preemptible(job):
                closed.add(job_class)  # the pass decides whether it may backfill
            elif found := self._fit(job, floor):
                if blocked:
                    self.backfilled.add(job.id)
                order.note(job, 1)
                yield job, found
            else:
                closed.add(job_class)
                blocked = blocked or (self._reserves and could_run(job, floor))

    def _fit(self, job: Job, floor: Capacity) -> tuple[Allocation, ...] | None:
        if job.id in self._passed_over:
            return None
        return placing.place(self._view.after_saving(job, job.spec.least), floor, self._placement)

    def _is_blocked(self, job: Job, floor: Capacity) -> bool:
        if found := self._fit(job, floor):
            placing.unbook(job, found, floor)
        return not found and could_run(job, floor)

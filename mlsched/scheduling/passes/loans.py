"""Lending out the devices of suspended jobs, so that those get them back.

A suspended job can go on only where it is. So its devices go to a job that could have displaced
it, or to one that will be gone by the time that it can have them all.
"""

import math
from collections.abc import Collection, Iterator
from functools import partial

from mlsched.model.job import Allocation, Job, State
from mlsched.scheduling.passes.order import Order
from mlsched.scheduling.passes.reservation import RISK, is_safely_preemptible
from mlsched.scheduling.passes.victims import GivesWay
from mlsched.scheduling.resources import placing
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.placing import Admits
from mlsched.scheduling.view import View


class Loans:
    """For one pass, which keeps `served` up to date."""

    def __init__(
        self,
        view: View,
        capacity: Capacity,
        order: Order,
        gives_way: GivesWay | None,
        served: Collection[str],
    ) -> None:
        self._view, self._capacity, self._served = view, capacity, served
        self._rank, self._gives_way = order.rank, gives_way
        self._blocked_seconds: dict[str, float] = {}

    def limit(self, job: Job) -> Admits | None:
        """Which allocations the job may have; None for any."""
        is_free = not self._view.has_suspended or job.state is State.SUSPENDED
        return None if is_free or self._view.is_promised(job) else partial(self._may_borrow, job)

    def choices(self, job: Job) -> list[Admits | None]:
        """Where the job may go, the best first: on devices that nobody needs, or else on loan."""
        if not self._view.has_suspended or job.state is State.SUSPENDED:
            return [None]
        return [lambda allocation: not any(self._in_the_way_of(allocation)), self.limit(job)]

    def must_return(self, job: Job, allocations: tuple[Allocation, ...]) -> bool:
        """Whether the job, booked there, is in the way of one that it could not have displaced."""
        if not self._view.has_suspended or job.state is State.SUSPENDED:
            return False
        lenders = (lender for each in allocations for lender in self._lenders(each, is_booked=True))
        return not all(self._displaces(job, lender) for lender in lenders)

    def _lenders(self, allocation: Allocation, is_booked: bool = False) -> Iterator[Job]:
        """Paused jobs are left out, since nobody knows when they will want their devices."""
        return (job for job in self._in_the_way_of(allocation, is_booked) if job.job_class)

    def _in_the_way_of(self, allocation: Allocation, is_booked: bool = False) -> Iterator[Job]:
        """The suspended jobs that could not go on beside this allocation."""
        if not (node_info := self._capacity[allocation.node]).suspended:
            return
        cores_left = node_info.spare()[1] - (0 if is_booked else len(allocation.cpu_slots))
        for key, job in self._view.holders(node_info).items():
            need = node_info.allocations[key].resumes_as
            if need and job and job.state is State.SUSPENDED and job.id not in self._served:
                is_apart = set(need.gpu_slots).isdisjoint(allocation.gpu_slots)
                if not is_apart or cores_left < (job.spec.cpus or 1):
                    yield job

    def _displaces(self, job: Job, lender: Job) -> bool:
        is_ahead = self._rank(job) > self._rank(lender)
        return is_ahead and self._gives_way is not None and self._gives_way(lender, job, False)

    def _may_borrow(self, job: Job, allocation: Allocation) -> bool:
        return not self.kept_for(job, allocation)

    def kept_for(self, job: Job, allocation: Allocation) -> str | None:
        """The suspended job for whose sake the job may not have this allocation."""
        for lender in self._lenders(allocation) if job.state is not State.SUSPENDED else ():
            if self._displaces(job, lender):
                continue
            if not (seconds := self._blocked_for(lender)):
                return lender.id
            is_brief = seconds == math.inf or self._view.chance_of_lasting(job, seconds) <= RISK
            if not (is_brief or is_safely_preemptible(job)):
                return lender.id
        return None

    def _blocked_for(self, lender: Job) -> float:
        """The predicted time until a suspended job could go on."""
        if lender.id not in self._blocked_seconds:
            self._blocked_seconds[lender.id] = self._predict_wait(lender)
        return self._blocked_seconds[lender.id]

    def _predict_wait(self, lender: Job) -> float:
        if placing.place(lender, self._capacity.copy(), placing.first_fit):
            return 0.0
        on_gpus, beside = list[Job](), list[Job]()
        for task in lender.attempts[-1].tasks:
            if (need := task.allocation.resumes_as) and need.node in self._capacity:
                node_info = self._capacity[need.node]
                for key, other in self._view.holders(node_info).items():
                    if other and (held := node_info.allocations[key]).cpu_slots:
                        is_apart = set(need.gpu_slots).isdisjoint(held.gpu_slots)
                        (beside if is_apart else on_gpus).append(other)
        if not (placing.within_quota(lender, self._capacity) and (on_gpus or beside)):
            return math.inf  # it waits for something other than these devices
        seconds = self._view.median_seconds
        return max(map(seconds, on_gpus)) if on_gpus else min(map(seconds, beside))

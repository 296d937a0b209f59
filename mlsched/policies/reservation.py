"""Keeping a node for the first job that cannot start, and what may use it meanwhile."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from mlsched.core import eviction
from mlsched.core.fit import barrier, fit
from mlsched.core.ledger import Ledger
from mlsched.core.view import View
from mlsched.model.job import Allocation, Job


@dataclass
class Reservation:
    job: Job
    #: The node as it will be when the job can start.
    future: Ledger
    #: Infinite if that depends on a job of unknown length.
    start_at: float
    #: Whether the job has waited `reserve_after`.
    overdue: bool

    def is_spare(self, key: str, allocation: Allocation) -> bool:
        """Whether the reserved job would fit beside this allocation."""
        trial = self.future.copy()
        trial.book(key, allocation)
        return isinstance(fit(self.job, trial), Allocation)

    def ends_in_time(self, job: Job, now: float) -> bool:
        """Only a time limit counts here: an estimate is no promise."""
        limit = job.spec.time_seconds
        return limit is not None and now + limit <= self.start_at < math.inf

    def tolerates(self, job: Job) -> bool:
        """Whether a job may go ahead although nobody can say that it will be gone in time."""
        if job.spec.time_seconds is not None and self.start_at < math.inf:
            return False
        return not self.overdue or (job.spec.preemptible and not eviction.loses_work(job))


def is_overdue(job: Job, view: View) -> bool:
    return job.waited_seconds(view.now) >= view.settings.reserve_after_seconds


def reserve(job: Job, ledgers: Iterable[Ledger], view: View) -> Reservation | None:
    """Choose the node that will have room soonest, or failing that after the fewest ends."""
    best: tuple[float, int, Ledger] | None = None
    for ledger in ledgers:
        if barrier(job, ledger):
            continue
        future, holders = ledger.copy(), view.holders(ledger)
        # Among jobs of unknown length, count first on those that hold what is scarce.
        ends = sorted(
            (_end(holders[key], view), -len(held.gpu_slots) if job.spec.gpus else 0, key)
            for key, held in ledger.holdings.items()
        )
        for released, (end, _, key) in enumerate(ends):
            future.release(key)
            if isinstance(fit(job, future), Allocation):
                if best is None or (end, released) < best[:2]:
                    best = (end, released, future)
                break
    return best and Reservation(job, best[2], best[0], is_overdue(job, view))


def _end(job: Job | None, view: View) -> float:
    remaining = view.remaining_seconds(job) if job else 0
    return math.inf if remaining is None else view.now + remaining

"""One pass over the queue: start what fits, preempt or reserve for what does not, and backfill."""

import math
from collections import Counter
from collections.abc import Callable

from mlsched.core.fit import fit
from mlsched.core.ledger import Ledger
from mlsched.core.view import View
from mlsched.model import ids
from mlsched.model.job import Allocation, Job
from mlsched.model.plan import Obstacle, Plan, Start, Wait
from mlsched.policies.preemption import find_clearing
from mlsched.policies.reservation import Reservation, is_overdue, reserve

#: How far down a lane to look for a job that is short enough to backfill.
BACKFILL_DEPTH = 100


def _key(job: Job) -> str:
    """The key under which a draft holds a booking that is only planned."""
    return ids.task_key(job.id, 0, 0)


class Round:
    def __init__(self, view: View, node_rank: Callable[[Ledger], tuple[int, ...]]) -> None:
        self._view = view
        self._node_rank = node_rank
        self._drafts = dict(view.ledgers)
        self._reservation: Reservation | None = None
        self._plan = Plan()

    def run(self) -> Plan:
        closed: set[str] = set()
        passed_over: Counter[str] = Counter()
        for lane, job in self._view.queued(closed):
            obstacles = self._start(job)
            if obstacles is None:
                continue
            if wait := self._make_room(job):
                self._plan.waits.setdefault(lane, wait)
                continue
            if lane not in self._plan.waits or not self._reservation:
                self._plan.waits.setdefault(lane, self._wait(job, obstacles))
            passed_over[lane] += 1
            shorter_may_fit = Obstacle.RESERVED in obstacles and job.spec.time_seconds
            if not shorter_may_fit or passed_over[lane] >= BACKFILL_DEPTH:
                closed.add(lane)
        return self._plan

    def _start(self, job: Job) -> Counter[Obstacle] | None:
        """Start the job if it can. Otherwise count what stood in its way."""
        obstacles: Counter[Obstacle] = Counter()
        for ledger in sorted(self._drafts.values(), key=self._placement_order):
            result = fit(job, ledger)
            if not isinstance(result, Allocation):
                obstacles[result] += 1
            elif (backfilled := self._admit(job, result)) is None:
                obstacles[Obstacle.RESERVED] += 1
            else:
                self._book(job, result)
                self._plan.starts.append(Start(job.id, (result,), backfilled))
                return None
        if self._view.absent_nodes:
            obstacles[Obstacle.NODE_DOWN] = self._view.absent_nodes
        return obstacles

    def _placement_order(self, ledger: Ledger) -> tuple[object, ...]:
        return (self._is_reserved(ledger.name), self._node_rank(ledger), ledger.name)

    def _is_reserved(self, node: str) -> bool:
        return self._reservation is not None and self._reservation.future.name == node

    def _admit(self, job: Job, allocation: Allocation) -> bool | None:
        """None if the reservation forbids this start; else whether the start may delay it."""
        reservation = self._reservation
        if reservation is None or not self._is_reserved(allocation.node):
            return False
        if reservation.ends_in_time(job, self._view.now):
            return False
        if reservation.is_spare(_key(job), allocation):
            reservation.future.book(_key(job), allocation)
            return False
        return True if reservation.tolerates(job) else None

    def _book(self, job: Job, allocation: Allocation) -> None:
        name = allocation.node
        if self._drafts[name] is self._view.ledgers[name]:
            self._drafts[name] = self._drafts[name].copy()
        self._drafts[name].book(_key(job), allocation)

    def _make_room(self, job: Job) -> Wait | None:
        """Claim the place of jobs that are stopping or can be made to."""
        reclaim = self._reservation is None and is_overdue(job, self._view)
        nodes = (
            ledger
            for name, ledger in self._drafts.items()
            if not (
                self._reservation
                and self._is_reserved(name)
                and not self._reservation.tolerates(job)
            )
        )
        clearing = find_clearing(job, nodes, self._view, self._plan.preemptions, reclaim)
        if clearing is None:
            return None
        self._plan.preemptions += [victim.id for victim in clearing.victims]
        # Booked on top of those who leave, so that no later job takes the part that is free now.
        self._book(job, clearing.allocation)
        replaces = tuple(sorted(other.id for other in clearing.victims + clearing.leaving))
        return Wait(
            job.id, node=clearing.allocation.node, replaces=replaces or ("a stale attempt",)
        )

    def _wait(self, job: Job, obstacles: Counter[Obstacle]) -> Wait:
        if self._reservation:
            holder = self._reservation.job.id if Obstacle.RESERVED in obstacles else None
            return Wait(job.id, dict(obstacles), reserved_for=holder)
        self._reservation = mine = reserve(job, self._drafts.values(), self._view)
        if mine is None:
            return Wait(job.id, dict(obstacles))
        start_at = math.ceil(mine.start_at) if mine.start_at < math.inf else None
        return Wait(job.id, dict(obstacles), mine.future.name, start_at)

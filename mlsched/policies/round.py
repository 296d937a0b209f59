"""One pass over the queue: start what fits, preempt or reserve for what does not, and backfill."""

import math
from collections import Counter

from mlsched.core import placing
from mlsched.core.placing import Placement
from mlsched.core.room import Room
from mlsched.core.view import View
from mlsched.model.job import Allocation, Job
from mlsched.model.plan import Obstacle, Plan, Start, Wait
from mlsched.policies.order import Order, by_priority
from mlsched.policies.preemption import Clearance, GivesWay
from mlsched.policies.reservation import Reservation, could_run, gives_back, is_overdue

#: How far down a lane to look for a job that is short enough to backfill.
BACKFILL_DEPTH = 100


def _size(job: Job) -> tuple[int, int, int]:
    spec = job.spec
    return spec.total_gpus, spec.task_count * (spec.cpus or 1), spec.mem_mib or 0


class Round:
    """Without options it skips jobs that do not fit, and preempts nobody.

    gives_way: which running jobs make room for one that is ahead of them.
    reserves: the first job that cannot start keeps nodes against those behind it.
    strict: that job holds up all behind it.
    sized: what has been decided for elastic jobs. Those that it leaves out try their smallest size.
    room: what it books in, for an order that watches it fill.
    """

    def __init__(
        self,
        view: View,
        placement: Placement,
        *,
        order: Order | None = None,
        gives_way: GivesWay | None = None,
        reserves: bool = False,
        strict: bool = False,
        sized: Plan | None = None,
        room: Room | None = None,
    ) -> None:
        self._view, self._placement = view, placement
        self._order = order or by_priority(view)
        self._reserves, self._strict = reserves, strict
        self._room = view.room() if room is None else room
        self._plan, self._sizes = sized or Plan(), sized is not None
        self._served = {start.job for start in (*self._plan.starts, *self._plan.claims)}
        jobs = view.unfinished()
        for start in (*self._plan.starts, *self._plan.claims):
            placing.book(jobs[start.job], start.allocations, self._room)
            if start.allocations and jobs[start.job].lane:
                self._order.note(jobs[start.job], 1)
        leaving = [
            *view.stopping(),
            *map(jobs.__getitem__, (*self._plan.resizes, *self._plan.preemptions)),
        ]
        self._clearance = Clearance(view, self._room, placement, self._order, gives_way, leaving)
        self._reservation: Reservation | None = None
        self._blocker: Wait | None = None

    def run(self) -> Plan:
        closed: set[str] = set()
        passed_over: Counter[str] = Counter()
        # The end of their victims may have moved a reservation onto the place that was cleared.
        for job in self._view.promised() if self._reserves else ():
            if job.id not in self._served:
                self._serve(job.lane or "", job)
                self._served.add(job.id)
        for lane, job in self._order.waiting(closed):
            self._clearance.reconsider(self._order.rank(job))
            if elder := self._elder(job):
                self._serve(elder.lane or "", elder)
                self._served.add(elder.id)
            if job.id in self._served or self._serve(lane, job):
                continue
            passed_over[lane] += 1
            if not self._shorter_may_fit(job) or passed_over[lane] >= BACKFILL_DEPTH:
                closed.add(lane)
            if not self._view.explains and self._is_over(job):
                break
        self._clearance.reconsider(-math.inf)
        self._plan.preemptions += self._clearance.evicted
        return self._plan

    def _serve(self, lane: str, job: Job) -> bool:
        """Whether the job starts, or will once others have stopped."""
        if self._sizes and job.spec.is_elastic:
            job = job.shaped(job.spec.least)
        if not placing.within_quota(job, self._room):
            self._plan.waits.setdefault(lane, Wait(job.id, over_quota=True))
            return False
        if not self._blocker and self._start(job):
            self._served.add(job.id)
            return True
        claim = None if self._blocker else self._claim(job)
        self._plan.waits.setdefault(lane, self._blocker or claim or self._wait(job))
        if claim:
            self._served.add(job.id)
            # Between users, the victims' owner may well be first again by the next round.
            if self._order.by_user or not gives_back(job):
                self._plan.promised.append(job.id)
        return claim is not None

    def _elder(self, job: Job) -> Job | None:
        """An overdue, larger job that goes first, as this one would not give the place back."""
        if not self._reserves or self._reservation or gives_back(job):
            return None
        if not (placing.might_fit(job.spec, self._room) or self._clearance.might_help(job)):
            return None
        rivals = [
            other
            for other in self._view.first_of_each_lane()
            if other.spec.urgency >= job.spec.urgency
            and not (self._order.by_user and other.user != job.user)
        ]
        if self._order.by_user and (kept := self._view.reserved_for()) and kept.user != job.user:
            rivals.append(kept)  # its owner's turn had come, and it keeps that
        elders = (
            other
            for other in rivals
            if _size(other) > _size(job)
            and other.id not in self._served
            and is_overdue(other, self._view)
            and could_run(other, self._room)
        )
        return min(elders, key=lambda other: other.submitted_at, default=None)

    def _is_over(self, job: Job) -> bool:
        """Whether nothing can be done for the jobs behind this one."""
        full = self._view.is_full(self._room)
        return bool(self._blocker) or (full and not self._clearance.might_help(job))

    def _refusal(self, job: Job, allocation: Allocation) -> Obstacle | None:
        if self._reservation and not self._reservation.admits(job, allocation):
            return Obstacle.RESERVED
        return None

    def _start(self, job: Job) -> bool:
        room, reservation = self._room, self._reservation
        if not placing.might_fit(job.spec, room):
            return False
        backfilled = False
        if reservation is None:
            allocations = placing.place(job, room, self._placement)
        else:
            allocations, backfilled = reservation.place_around(job, room)
        if allocations:
            self._clearance.follow(job, allocations)
            self._order.note(job, 1)
            self._plan.starts.append(
                Start(
                    job.id, allocations, backfilled, job.spec.shape if job.spec.is_elastic else None
                )
            )
        return bool(allocations)

    def _claim(self, job: Job) -> Wait | None:
        """Claim the place of jobs that are stopping or can be made to."""
        reservation = self._reservation
        if reservation is None:
            return self._clearance.claim(job, self._reserves and is_overdue(job, self._view))
        if reservation.is_harmless(job):
            return self._clearance.claim(job)
        return self._clearance.claim(job, admits=lambda a: reservation.admits(job, a))

    def _shorter_may_fit(self, job: Job) -> bool:
        limited = self._reservation is not None and job.spec.time_seconds is not None
        return limited and placing.might_fit(job.spec, self._room)

    def _wait(self, job: Job) -> Wait:
        view, room, earlier = self._view, self._room, self._reservation
        obstacles: dict[Obstacle, int] = {}
        if view.explains:
            obstacles = placing.obstacles(job, room, lambda found: self._refusal(job, found))
            if view.absent_nodes:
                obstacles[Obstacle.NODE_DOWN] = view.absent_nodes
        if earlier:
            holder = earlier.job.id if Obstacle.RESERVED in obstacles else None
            return Wait(job.id, obstacles, reserved_for=holder)
        wait = Wait(job.id, obstacles)
        if not (self._reserves or self._strict) or not could_run(job, room):
            return wait
        if self._strict:
            self._blocker = wait
            return wait
        self._reservation = mine = Reservation(job, view, room.copy(), self._placement)
        self._plan.reserved_for = job.id
        if not view.explains:
            return wait
        if not mine.nodes:
            self._reservation = self._plan.reserved_for = None
            return wait
        start_at = math.ceil(mine.start_at) if mine.start_at < math.inf else None
        return Wait(job.id, obstacles, ", ".join(mine.nodes), start_at)

"""One pass over the queue: start what fits, preempt or reserve for what does not, and backfill."""

import math
from collections.abc import Iterator
from itertools import islice

from mlsched.core import placing
from mlsched.core.placing import Placement
from mlsched.core.queue import split_lane
from mlsched.core.room import Room
from mlsched.core.view import View
from mlsched.model.job import Job
from mlsched.model.plan import Plan, Promise, Start, Wait
from mlsched.policies.explaining import explain
from mlsched.policies.order import Order, by_priority
from mlsched.policies.preemption import Clearance
from mlsched.policies.reservation import Reservation, could_run, elder_of, gives_back, is_overdue
from mlsched.policies.victims import GivesWay

#: How far down a lane to look for a job that is short enough to backfill.
BACKFILL_DEPTH, _DEPTH_IN_FOCUS = 100, 10
#: After so many starts, a round with a focus leaves the rest to the next.
_STARTS_IN_HASTE = 8
#: While so many jobs wait for others to stop, it preempts no more.
_PROMISES_IN_FOCUS = 32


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
        promised = self._view.promised()
        if self._view.focus is not None:
            self._keep_promises(promised)
        elif self._reserves:
            # The end of their victims may have moved a reservation onto the place that was cleared.
            for job, _ in promised:
                if job.id not in self._served:
                    self._serve(job.lane or "", job)
                    self._served.add(job.id)
        closed: set[str] = set()
        if (focus := self._view.focus) is None:
            self._pass(self._order.waiting(closed), closed)
        else:
            self._start_what_fits()
            for lane in () if self._plan.is_cut_short else focus:
                self._pass(islice(self._view.queued_in(lane), _DEPTH_IN_FOCUS), closed)
        self._clearance.reconsider(-math.inf)
        self._plan.preemptions += self._clearance.evicted
        return self._plan

    def _keep_promises(self, promised: list[tuple[Job, Promise]]) -> None:
        """As they were made. One lapses if its job cannot start once the others have gone."""
        clearing, due = self._clearance.nodes_being_cleared() if promised else (), []
        for job, promise in promised:
            if job.id in self._served:
                continue
            if not any(each.node in clearing for each in promise.allocations):
                due.append(job)
                continue
            placing.book(job, promise.allocations, self._room)
            self._order.note(job, 1)
            self._served.add(job.id)
            self._plan.promised[job.id] = promise
            self._plan.waits.setdefault(job.lane or "", promise.wait)
        for job in due:
            if self._start(self._as_tried(job)):
                self._served.add(job.id)

    def _pass(self, waiting: Iterator[tuple[str, Job]], closed: set[str]) -> None:
        passed_over: dict[str, int] = {}
        for lane, job in waiting:
            self._clearance.reconsider(self._order.rank(job))
            self._serve_elder(job)
            if job.id in self._served or self._serve(lane, job):
                continue
            passed_over[lane] = passed_over.get(lane, 0) + 1
            if not self._shorter_may_fit(job) or passed_over[lane] >= BACKFILL_DEPTH:
                closed.add(lane)
                if self._view.focus is not None:
                    break
            if not self._view.explains and self._is_over(job):
                break

    def _start_what_fits(self) -> None:
        """Go through the order only as far as something may start. A job that does not speaks for
        the lanes of its demand, whoever's they are."""
        view, room, closed = self._view, self._room, set[str]()
        demands = view.lanes_by_demand()
        lanes, has_sifted = sum(map(len, demands.values())), False
        for lane, job in self._order.waiting(closed):
            if lane in closed:
                continue
            self._serve_elder(job)
            if job.id in self._served:
                continue
            if self._serve(lane, job, in_haste=True):
                if len(self._plan.starts) >= _STARTS_IN_HASTE:
                    self._plan.is_cut_short = True
                    return
                has_sifted = False
                continue
            closed.add(lane)
            if placing.within_quota(self._as_tried(job), room):
                closed |= self._no_better_off(job.user, demands[split_lane(lane)[1]])
            # Until someone has a reservation, the next in the order may be owed it.
            if not has_sifted and (self._reservation or not (self._reserves or self._strict)):
                has_sifted = True
                for alike in demands.values():
                    spec = self._as_tried(view.first_of(next(iter(alike)))).spec
                    if not placing.could_fit(spec, room):
                        closed |= alike
            if self._blocker or len(closed) == lanes:
                return

    def _no_better_off(self, user: str, lanes: set[str]) -> set[str]:
        access = self._room.access
        if all(own := access(user)):
            return lanes
        return {lane for lane in lanes if access(split_lane(lane)[0]) == own}

    def _as_tried(self, job: Job) -> Job:
        return job.shaped(job.spec.least) if self._sizes and job.spec.is_elastic else job

    def _serve_elder(self, job: Job) -> None:
        if elder := self._elder(job):
            self._serve(elder.lane or "", elder)
            self._served.add(elder.id)

    def _serve(self, lane: str, job: Job, in_haste: bool = False) -> bool:
        """Whether the job starts, or will once others have stopped."""
        job = self._as_tried(job)
        if not placing.within_quota(job, self._room):
            self._plan.waits.setdefault(lane, Wait(job.id, over_quota=True))
            return False
        has_failed = self._reservation is not None and self._reservation.job.id == job.id
        if not (self._blocker or has_failed) and self._start(job):
            self._served.add(job.id)
            return True
        if in_haste:
            self._take_precedence(job)
            return False
        claim = None if self._blocker else self._claim(job)
        self._plan.waits.setdefault(lane, self._blocker or claim or self._wait(lane, job))
        if claim:
            self._served.add(job.id)
            # Between users, the victims' owner may well be first again by the next round.
            if self._order.by_user or not gives_back(job) or self._view.focus is not None:
                self._plan.promised[job.id] = Promise(self._clearance.claimed_by(job), claim)
        return claim is not None

    def _elder(self, job: Job) -> Job | None:
        """An overdue, larger job that goes first, as this one would not give the place back."""
        if not self._reserves or self._reservation or gives_back(job):
            return None
        if not (placing.might_fit(job.spec, self._room) or self._clearance.might_help(job)):
            return None
        return elder_of(job, self._view, self._room, self._order.by_user, self._served)

    def _is_over(self, job: Job) -> bool:
        """Whether nothing can be done for the jobs behind this one."""
        full = self._view.is_full(self._room)
        return bool(self._blocker) or (full and not self._clearance.might_help(job))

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
        if self._view.focus is not None and len(self._plan.promised) >= _PROMISES_IN_FOCUS:
            return None
        reservation = self._reservation
        if reservation is None or reservation.job.id == job.id:
            return self._clearance.claim(job, self._reserves and is_overdue(job, self._view))
        if reservation.is_harmless(job):
            return self._clearance.claim(job)
        return self._clearance.claim(job, admits=lambda a: reservation.admits(job, a))

    def _shorter_may_fit(self, job: Job) -> bool:
        limited = self._reservation is not None and job.spec.time_seconds is not None
        return limited and placing.might_fit(job.spec, self._room)

    def _take_precedence(self, job: Job) -> None:
        """If it is the first that cannot start, keep nodes for it, or hold up the rest."""
        view, room = self._view, self._room
        if self._reservation or self._blocker or not (self._reserves or self._strict):
            return
        if not could_run(job, room):
            return
        if self._strict:
            self._blocker = explain(job, job.lane or "", view, room, None)
            return
        self._reservation = Reservation(job, view, room.copy(), self._placement)
        self._plan.reserved_for = job.id
        if view.explains and view.focus is None and not self._reservation.nodes:
            self._reservation = self._plan.reserved_for = None

    def _wait(self, lane: str, job: Job) -> Wait:
        if lane in self._plan.waits and (self._reservation or not self._reserves):
            return self._plan.waits[lane]
        why = explain(job, lane, self._view, self._room, self._reservation)
        self._take_precedence(job)
        if not (self._view.explains and (kept := self._reservation) and kept.job.id == job.id):
            return why
        start_at = math.ceil(kept.start_at) if kept.start_at < math.inf else None
        return Wait(job.id, why.obstacles, ", ".join(kept.nodes) or None, start_at)

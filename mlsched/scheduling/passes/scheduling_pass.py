"""One pass over the queue: start what fits, preempt or reserve for what does not, and backfill."""

import math
from collections import Counter
from functools import partial

from mlsched.model.job import Allocation, Job, State
from mlsched.model.plan import Plan, Promise, Start, Wait
from mlsched.scheduling.passes.loans import Loans
from mlsched.scheduling.passes.order import Order, Waiting, by_priority
from mlsched.scheduling.passes.preemption import PreemptionPlan
from mlsched.scheduling.passes.reservation import (
    Reservation,
    could_run,
    explain,
    is_overdue,
    is_safely_preemptible,
    starved_job,
)
from mlsched.scheduling.passes.victims import GivesWay
from mlsched.scheduling.queue import split_class
from mlsched.scheduling.resources import placing
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.placing import Placement
from mlsched.scheduling.view import View


class SchedulingPass:
    """Without options it skips jobs that do not fit, and preempts nobody.

    gives_way: which running jobs make room for one that is ahead of them.
    reserves: the first job that cannot start keeps nodes against those behind it.
    strict: that job holds up all behind it.
    sized: what has been decided for elastic jobs. Those that it leaves out try their smallest size.
    capacity: the capacity to book in, for an order that needs to watch it fill.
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
        capacity: Capacity | None = None,
    ) -> None:
        self._view, self._placement = view, placement
        self._order = order or by_priority(view)
        self._reserves, self._strict = reserves, strict
        self._capacity = view.capacity() if capacity is None else capacity
        self._plan, self._sizes = sized or Plan(), sized is not None
        self._served = {start.job for start in (*self._plan.starts, *self._plan.claims)}
        jobs = view.unfinished()
        for start in (*self._plan.starts, *self._plan.claims):
            placing.book(jobs[start.job], start.allocations, self._capacity)
            if start.allocations and jobs[start.job].job_class:
                self._order.note(jobs[start.job], 1)
        leaving = [
            *view.stopping(),
            *map(jobs.__getitem__, (*self._plan.resizes, *self._plan.preemptions)),
        ]
        self._preemptions = PreemptionPlan(
            view, self._capacity, placement, self._order, gives_way, leaving
        )
        self._loans = Loans(view, self._capacity, self._order, gives_way, self._served)
        self._reservation: Reservation | None = None
        self._blocker: Wait | None = None
        #: An exhaustive pass recomputes every claim and reservation.
        self._is_exhaustive = view.budget.classes is None

    def run(self) -> Plan:
        view, budget, closed = self._view, self._view.budget, set[str]()
        for job, nodes in view.migrating():
            if found := placing.place(job, self._capacity, placing.on_nodes(nodes)):
                self._note_start(job, found, False)
                self._served.add(job.id)
        for job, gpu_type in view.moving():
            self._finish_move(job.on_gpu_type(gpu_type), gpu_type)
        if self._is_exhaustive:
            # The end of their victims may have moved a reservation onto the place that was cleared.
            for job, _ in view.promised() if self._reserves else ():
                if job.id not in self._served:
                    self._serve(job.job_class or "", job)
                    self._served.add(job.id)
        else:
            self._keep_promises(view.promised())
        self._walk(self._order.waiting, set(), in_depth=self._is_exhaustive)
        classes = iter(budget.classes or ())
        while not self._plan.is_cut_short and (job_class := next(classes, None)):
            self._walk(partial(view.queued_in, job_class, budget.depth), closed, in_depth=True)
        self._preemptions.reconsider(-math.inf)
        self._plan.is_overdue = bool(self._reservation and self._reservation.has_become_firm)
        for job_id in self._preemptions.evicted:
            is_suspended = job_id in self._preemptions.suspended
            (self._plan.suspensions if is_suspended else self._plan.preemptions).append(job_id)
        return self._plan

    def _finish_move(self, job: Job, gpu_type: str) -> None:
        """Start the job on its new type, or keep its place there until the other has stopped."""
        if self._start(job):
            self._served.add(job.id)
        elif claim := self._claim(job):
            self._plan.waits.setdefault(job.job_class or "", claim)
            self._plan.moves[job.id] = gpu_type
            self._served.add(job.id)

    def _keep_promises(self, promised: list[tuple[Job, Promise]]) -> None:
        """Keep earlier passes' promises. One lapses if its job cannot start once it is due."""
        clearing, due = self._preemptions.nodes_being_cleared() if promised else (), []
        for job, promise in promised:
            if job.id in self._served:
                continue
            if not any(each.node in clearing for each in promise.allocations):
                due.append(job)
                continue
            placing.book(job, promise.allocations, self._capacity)
            self._order.note(job, 1)
            self._served.add(job.id)
            self._plan.promised[job.id] = promise
            self._plan.waits.setdefault(job.job_class or "", promise.wait)
        for job in due:
            if self._start(self._as_tried(job)):
                self._served.add(job.id)

    def _walk(self, waiting: Waiting, closed: set[str], in_depth: bool) -> None:
        """Serve jobs in order. When one cannot start, close the classes that cannot either."""
        view, passed_over, has_sifted = self._view, Counter[str](), False
        for job_class, job in waiting(closed):
            if job_class in closed:
                continue
            self._preemptions.reconsider(self._order.rank(job))
            self._serve_starved(job)
            if job.id in self._served:
                continue
            if self._serve(job_class, job, in_depth):
                if len(self._plan.starts) >= view.budget.starts:
                    self._plan.is_cut_short = True
                    return
                has_sifted = False
                continue
            passed_over[job_class] += 1
            may_backfill = in_depth and passed_over[job_class] < view.budget.depth
            if not (may_backfill and self._shorter_may_fit(job)):
                closed.add(job_class)
            if not in_depth:
                if placing.within_quota(self._as_tried(job), self._capacity):
                    closed |= self._same_demand(job.user, job_class)
                # Until someone has a reservation, the next in the order may be owed it.
                if not has_sifted and (self._reservation or not (self._reserves or self._strict)):
                    closed |= self._too_large()
                    has_sifted = True
            if len(closed) == view.class_count or self._is_over(job, in_depth):
                return

    def _too_large(self) -> set[str]:
        """The job classes that clearly do not fit in the free capacity."""
        found = set[str]()
        for alike in self._view.classes_by_demand().values():
            spec = self._as_tried(self._view.first_of(next(iter(alike)))).spec
            if not placing.could_fit(spec, self._capacity):
                found |= alike
        return found

    def _same_demand(self, user: str, job_class: str) -> set[str]:
        """The job classes with the same demand, of users who may use the same nodes."""
        job_classes = self._view.classes_by_demand()[split_class(job_class)[1]]
        access = self._capacity.access
        if all(own := access(user)):
            return job_classes
        return {job_class for job_class in job_classes if access(split_class(job_class)[0]) == own}

    def _as_tried(self, job: Job) -> Job:
        return job.shaped(job.spec.least) if self._sizes and job.spec.is_elastic else job

    def _serve_starved(self, job: Job) -> None:
        if starved := self._starved(job):
            self._serve(starved.job_class or "", starved)
            self._served.add(starved.id)

    def _serve(self, job_class: str, job: Job, in_depth: bool = True) -> bool:
        """Whether the job starts, or will once others have stopped."""
        job = self._as_tried(job)
        if not placing.within_quota(job, self._capacity):
            self._plan.waits.setdefault(job_class, Wait(job.id, over_quota=True))
            return False
        has_failed = self._reservation is not None and self._reservation.job.id == job.id
        # A suspended job frees its memory only by ending, so nothing may hold it up.
        is_blocked = self._blocker and job.state is not State.SUSPENDED
        if not (is_blocked or has_failed) and self._start(job):
            self._served.add(job.id)
            return True
        if not in_depth:
            self._take_precedence(job)
            return False
        claim = None if self._blocker else self._claim(job)
        self._plan.waits.setdefault(job_class, self._blocker or claim or self._wait(job_class, job))
        if claim:
            self._served.add(job.id)
            # Under fair share, the victims' owner may be first in line again by the next pass.
            is_contested = self._order.by_user or self._preemptions.suspended
            if is_contested or not is_safely_preemptible(job) or not self._is_exhaustive:
                self._plan.promised[job.id] = Promise(self._preemptions.claimed_by(job), claim)
        return claim is not None

    def _starved(self, job: Job) -> Job | None:
        """The starved job to serve before `job`, if `job` could start and not be preempted."""
        if not self._reserves or self._reservation or is_safely_preemptible(job):
            return None
        if not (placing.might_fit(job.spec, self._capacity) or self._preemptions.might_help(job)):
            return None
        return starved_job(job, self._view, self._capacity, self._order.by_user, self._served)

    def _is_over(self, job: Job, in_depth: bool) -> bool:
        """Whether nothing is left to do, or to explain, for the jobs behind this one."""
        if in_depth and self._view.explains:
            return False
        if self._blocker or not in_depth:
            return bool(self._blocker) and not self._view.has_suspended
        return self._view.is_full(self._capacity) and not self._preemptions.might_help(job)

    def _start(self, job: Job) -> bool:
        capacity, reservation = self._capacity, self._reservation
        if not placing.might_fit(job.spec, capacity):
            return False
        for admits in self._loans.choices(job):
            if reservation is None:
                allocations, backfilled = (
                    placing.place(job, capacity, self._placement, admits),
                    False,
                )
            else:
                allocations, backfilled = reservation.place_around(job, capacity, admits)
            if allocations:
                self._note_start(
                    job, allocations, backfilled or self._loans.must_return(job, allocations)
                )
                return True
        return False

    def _note_start(self, job: Job, allocations: tuple[Allocation, ...], backfilled: bool) -> None:
        self._preemptions.note_started(job, allocations)
        self._order.note(job, 1)
        shape = job.spec.shape if job.spec.is_elastic else None
        self._plan.starts.append(Start(job.id, allocations, backfilled, shape))

    def _claim(self, job: Job) -> Wait | None:
        """Claim the place of jobs that are stopping or can be preempted."""
        if len(self._plan.promised) >= self._view.budget.claims:
            return None
        reservation, admits = self._reservation, self._loans.limit(job)
        if reservation is None or reservation.job.id == job.id:
            overdue = self._reserves and is_overdue(job, self._view)
            return self._preemptions.claim(job, overdue, admits)
        if not reservation.is_harmless(job):
            admits = placing.both(partial(reservation.admits, job), admits)
        return self._preemptions.claim(job, admits=admits)

    def _shorter_may_fit(self, job: Job) -> bool:
        is_time_short = self._reservation is not None or self._view.has_bookings
        return (
            is_time_short
            and job.spec.time_seconds is not None
            and placing.might_fit(job.spec, self._capacity)
        )

    def _take_precedence(self, job: Job) -> None:
        """Give the first job that cannot start a reservation or, if strict, block the rest."""
        view, capacity = self._view, self._capacity
        if self._reservation or self._blocker or not (self._reserves or self._strict):
            return
        if not could_run(job, capacity):
            return
        if self._strict:
            self._blocker = explain(job, job.job_class or "", view, capacity, None)
            return
        self._reservation = Reservation(job, view, capacity.copy(), self._placement)
        self._plan.reserved_for = job.id
        if view.explains and self._is_exhaustive and not self._reservation.nodes:
            self._reservation = self._plan.reserved_for = None

    def _wait(self, job_class: str, job: Job) -> Wait:
        if job_class in self._plan.waits and (self._reservation or not self._reserves):
            return self._plan.waits[job_class]
        lender = self._loans.kept_for
        why = explain(job, job_class, self._view, self._capacity, self._reservation, lender)
        self._take_precedence(job)
        if not (self._view.explains and (kept := self._reservation) and kept.job.id == job.id):
            return why
        start_at = math.ceil(kept.start_at) if kept.start_at < math.inf else None
        return Wait(
            job.id, why.obstacles, ", ".join(kept.nodes) or None, start_at, (), why.reserved_for
        )

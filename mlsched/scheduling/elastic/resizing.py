"""Resizing elastic jobs in a pass. The policy chooses the sizes, and this module places them.

Every job's smallest size comes before any job's extra, so elastic jobs shrink for waiting jobs.
"""

from collections.abc import Callable, Iterable

from mlsched.model.job import Allocation, Job, State
from mlsched.model.plan import Plan, Start, Wait
from mlsched.model.spec import Shape
from mlsched.scheduling.elastic.admission import Admission, is_between_sizes, trim
from mlsched.scheduling.elastic.pool import Pool
from mlsched.scheduling.elastic.sizes import PAUSED, Size, Sizes
from mlsched.scheduling.elastic.trials import with_trials
from mlsched.scheduling.passes.order import Order, by_priority
from mlsched.scheduling.passes.reservation import has_node_for
from mlsched.scheduling.resources import placing
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.placing import Placement
from mlsched.scheduling.view import View

#: Chooses a size for each job, and takes whatever exceeds their smallest sizes from the pool.
Share = Callable[[list[Sizes], Pool], list[Size]]
#: How long to wait for a job's speed to be measured before resizing it regardless.
_UNMEASURED_SECONDS = 20.0
_TRIES, _FREE_RESTARTS = 6, 5


class _NoPlace(Exception):
    """The totals fit, but the nodes have no place, or no better place, for this job."""

    def __init__(self, job: Job) -> None:
        self.job = job


def resize(
    view: View,
    placement: Placement,
    share: Share,
    *,
    reserves: bool = False,
    order: Callable[[View], Order] = by_priority,
) -> Plan:
    """Plan the starts, resizes and batch sizes of elastic jobs. Other jobs are left to the pass.

    With `reserves`, the pass also gets the elastic jobs that might delay a reservation.
    """
    if not view.elastic():
        return Plan()
    early, left_alone = set[str](), set[str]()
    for _ in range(_TRIES):
        try:
            return _Resizing(view, placement, reserves, early, left_alone).plan(share, order(view))
        except _NoPlace as failure:
            job = failure.job
            has_tried = job.state is State.RUNNING or job.id in early or not job.spec.is_elastic
            (left_alone if has_tried else early).add(job.id)
    return _Resizing(view, placement, reserves, early, left_alone).keep_promises()


def _hide_lent_gpus(view: View, capacity: Capacity) -> None:
    """Book the idle GPUs that suspended jobs wait for. Only the pass may lend those out."""
    for job in view.suspended():
        for task in job.attempts[-1].tasks if job.job_class else ():
            if (need := task.allocation.resumes_as) and need.node in capacity and not task.outcome:
                idle = set(need.gpu_slots).intersection(capacity[need.node].idle_gpu_slots())
                capacity.book(f"lent-{task.key}", Allocation(need.node, (), tuple(idle)))


class _Resizing:
    """One try at placing the chosen sizes. The `early` jobs are placed before all others."""

    def __init__(
        self,
        view: View,
        placement: Placement,
        reserves: bool,
        early: set[str],
        left_alone: set[str],
    ) -> None:
        self._view, self._placement = view, placement
        self._early, self._left_alone = early, left_alone
        self._present = view.capacity()
        self._future = view.capacity()
        for job in view.stopping():
            placing.vacate(job, self._future)
        for key, node in view.stale_tasks():
            self._future.release(key, node)
        for capacity in (self._present, self._future) if view.has_suspended else ():
            _hide_lent_gpus(view, capacity)
        self._cores = max((len(node_info.node.spec.cpus) for node_info in self._present), default=1)
        self._admission = Admission(view, placement, reserves, left_alone)
        self._plan = Plan()

    def keep_promises(self) -> Plan:
        """The fallback plan: give each job that stopped to be resized its smallest size."""
        for job in self._admission.overdue:
            if found := placing.place(self._shaped(job, None), self._future, self._placement):
                self._give(job, job.spec.least, found)
        return self._plan

    def _sizes(self, job: Job, allocations: Iterable[Allocation]) -> Sizes:
        """Of a job whose smallest size is booked on the same type of GPU as these allocations."""
        view, present = self._view, self._present
        if not job.spec.gpus or len(view.gpu_types) < 2:
            return Sizes(job, view, self._cores)
        later, home = self._shaped(job, None), view.gpu_type_of(allocations) or ""
        reachable = [
            name
            for name in view.gpu_types
            if name == home or has_node_for(later.on_gpu_type(name), present.with_gpu_type(name))
        ]
        return Sizes(job, view, self._cores, reachable, home)

    def _may_resize(self, job: Job) -> bool:
        attempt, view = job.attempts[-1], self._view
        seen = attempt.measured or attempt.run_seconds(view.now) >= _UNMEASURED_SECONDS + (
            view.family(job).restart_seconds or 0
        )
        all_in_use = all(task.allocation.node in self._present for task in attempt.tasks)
        return seen and all_in_use and view.may_resize(job) and job.id not in self._left_alone

    def _has_rested(self, sizes: Sizes) -> bool:
        """Each restart lengthens the wait for the next, or noisy speeds would keep jobs moving."""
        attempts = sizes.job.attempts
        rest = (len(attempts) - _FREE_RESTARTS) * sizes.restart_seconds
        return attempts[-1].run_seconds(self._view.now) >= rest

    def plan(self, share: Share, order: Order) -> Plan:
        running = [
            self._sizes(job, (task.allocation for task in job.attempts[-1].tasks))
            for job in self._view.elastic()
            if job.state is State.RUNNING
        ]
        anyone_waits = any(not is_between_sizes(job) for job in self._view.first_of_each_class())
        movable = [
            sizes
            for sizes in running
            if self._may_resize(sizes.job) and (anyone_waits or self._has_rested(sizes))
        ]
        floor = self._future.copy()
        for sizes in movable:
            trim(sizes.job, floor)
        admitted = list(self._admission.admit(floor, order))
        sized = movable + [self._sizes(*each) for each in admitted if each[0].spec.is_elastic]
        pool = Pool(floor, (sizes.smallest for sizes in sized))
        chosen = with_trials(sized, share(sized, pool), pool, self._view.now) if sized else []
        targets = list(zip(sized, chosen, strict=True))
        paused = {sizes.job.id: sizes.job for sizes, size in targets if size is PAUSED}
        first = [
            e
            for e in admitted
            if not e[0].spec.is_elastic or e[0].id in self._early - paused.keys()
        ]
        for job in paused.values():
            if job.attempt:
                placing.vacate(job, self._future)
        self._carry_out([each for each in targets if each[1] is not PAUSED], first)
        for job in paused.values():
            self._pause(job)
        for sizes in running:
            job, current = sizes.job, sizes.current
            batch = current and sizes.for_now(current).batch
            if (
                batch
                and batch != job.spec.batch
                and job.id not in (*self._plan.resizes, *self._plan.preemptions)
            ):
                self._plan.batches[job.id] = batch
        return self._plan

    def _pause(self, job: Job) -> None:
        if job.job_class:
            self._plan.claims.append(Start(job.id, ()))
            self._plan.waits.setdefault(job.job_class, Wait(job.id, paused=True))
        elif placing.can_stay(job, self._future):
            placing.reinstate(job, self._future)
        else:
            self._plan.preemptions.append(job.id)

    def _shaped(self, job: Job, size: Size | None) -> Job:
        later = self._view.after_saving(job, size.shape if size else job.spec.least)
        return later.on_gpu_type(size.gpu_type) if size and size.gpus else later

    def _carry_out(
        self, targets: list[tuple[Sizes, Size]], first: list[tuple[Job, tuple[Allocation, ...]]]
    ) -> None:
        future = self._future
        shrinking = {s.job.id for s, size in targets if s.current and not s.current.within(size)}
        for sizes, _ in targets:
            if sizes.job.id in shrinking:
                placing.vacate(sizes.job, future)
        kept = {
            job.id: self._book_smallest(job, intended, targets, shrinking)
            for job, intended in first
        }
        for sizes, _ in targets:
            if (job := sizes.job).id in shrinking and not job.spec.gpus:
                # A GPU job without --cpus would take all the cores that it finds.
                kept[job.id] = placing.place(self._shaped(job, None), future, self._placement) or ()
        giving_up = []
        for sizes, size in sorted(targets, key=lambda target: (-target[1].gpus, -target[1].cores)):
            job = sizes.job
            if sizes.current is None or job.id in shrinking:
                placing.unbook(job, kept.get(job.id, ()), future)
                if not (found := self._place(sizes, size, 0.0) or self._place_smallest(sizes)):
                    raise _NoPlace(job)
                if sizes.current and sizes.speedup(found[0]) < sizes.speedup(sizes.current):
                    giving_up.append((job, sizes.for_now(found[0]), found[1]))
                else:
                    self._give(job, sizes.for_now(found[0]), found[1])
            elif size.restarts:
                placing.vacate(job, future)
                if found := self._place(sizes, size, sizes.speedup(sizes.current)):
                    self._give(job, sizes.for_now(found[0]), found[1])
                else:
                    placing.reinstate(job, future)
        for job, shape, allocations in giving_up:
            placing.unbook(job, allocations, future)
            if placing.can_stay(job, future):  # nobody could use what it would give up
                placing.reinstate(job, future)
            else:
                placing.book(job, allocations, future)
                self._give(job, shape, allocations)

    def _book_smallest(
        self,
        job: Job,
        intended: tuple[Allocation, ...],
        targets: list[tuple[Sizes, Size]],
        shrinking: set[str],
    ) -> tuple[Allocation, ...]:
        """Book the job's smallest size where it is free, or else shrink the jobs in its way."""
        future, least = self._future, self._shaped(job, None)
        if found := placing.place(least, self._present, self._placement):
            if not any(future[each.node].conflict(each) for each in found):
                placing.book(job, found, future)
                placing.unbook(job, found if job.spec.is_elastic else (), self._present)
                return found
            placing.unbook(job, found, self._present)
        if found := placing.place(least, future, self._placement):
            return found
        nodes = {allocation.node for allocation in intended}
        for sizes, _ in targets:
            grown = sizes.current and not sizes.current.within(sizes.smallest)
            held = sizes.job.attempts[-1].tasks if grown and sizes.job.id not in shrinking else []
            if any(task.allocation.node in nodes for task in held):
                shrinking.add(sizes.job.id)
                placing.vacate(sizes.job, future)
        if found := placing.place(least, future, self._placement):
            return found
        raise _NoPlace(job)

    def _give(self, job: Job, shape: Shape, allocations: tuple[Allocation, ...]) -> None:
        """Start the job on these allocations if they are free, or else claim them for it."""
        plan = self._plan
        start = Start(job.id, allocations, job.id in self._admission.backfilled, shape)
        if job.job_class and not any(self._present[a.node].conflict(a) for a in allocations):
            placing.book(job, allocations, self._present)
            plan.starts.append(start)
            return
        plan.claims.append(start)
        nodes = [allocation.node for allocation in allocations]
        if job.state is State.RUNNING:
            held = sorted(task.allocation.node for task in job.attempts[-1].tasks)
            is_same_type = (self._view.gpu_type_of(allocations) or "") == job.attempts[-1].gpu_type
            if shape[:2] == job.spec.shape[:2] and sorted(nodes) == held and is_same_type:
                raise _NoPlace(job)
            plan.resizes.append(job.id)
        elif job.job_class:
            capacity, nodes = self._view.capacity(), list(dict.fromkeys(nodes))
            holders = (
                other for node in nodes for other in self._view.holders(capacity[node]).values()
            )
            others = {
                j.id for j in holders if j and (j.spec.is_elastic or j.state is State.STOPPING)
            }
            wait = Wait(job.id, node=", ".join(nodes), replaces=tuple(sorted(others)))
            plan.waits.setdefault(job.job_class, wait)

    def _place(
        self, sizes: Sizes, target: Size, to_beat: float
    ) -> tuple[Size, tuple[Allocation, ...]] | None:
        """Book the best size up to the target, judged by the nodes that it would really get."""
        best = None
        for size in (target, *reversed(sizes.fallbacks)) if target.firm else ():
            if found := placing.place(self._shaped(sizes.job, size), self._future, self._placement):
                if size is target:
                    return size, found
                placing.unbook(sizes.job, found, self._future)
                best, to_beat = (size, found), sizes.speedup(size)
                break
        for size in reversed([o for o in sizes.options if o.within(target)]):
            if sizes.speedup(size) <= to_beat:
                break
            if found := placing.place(self._shaped(sizes.job, size), self._future, self._placement):
                placing.unbook(sizes.job, found, self._future)
                nodes = len({allocation.node for allocation in found})
                real = sizes.best(*size.shape[:2], nodes, size.gpu_type)
                if sizes.speedup(real) > to_beat:
                    best, to_beat = (real, found), sizes.speedup(real)
        if best:
            placing.book(sizes.job, best[1], self._future)
        return best

    def _place_smallest(self, sizes: Sizes) -> tuple[Size, tuple[Allocation, ...]] | None:
        """Book its smallest size, on whichever type of GPU has room."""
        if found := placing.place(self._shaped(sizes.job, None), self._future, self._placement):
            gpu_type = self._view.gpu_type_of(found) if sizes.job.spec.gpus else None
            return sizes.best(*sizes.job.spec.least[:2], gpu_type=gpu_type), found
        return None

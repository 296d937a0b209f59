"""A round's work on elastic jobs. A policy says who gets how much; this makes it fit.

Every job's smallest size comes before any job's extra, so elastic jobs shrink for whoever waits.
"""

from collections.abc import Callable, Iterator

from mlsched.core import placing
from mlsched.core.placing import Placement
from mlsched.core.room import Room
from mlsched.core.view import View
from mlsched.model.job import Allocation, Job, Reason, State
from mlsched.model.plan import Plan, Start, Wait
from mlsched.model.spec import Shape
from mlsched.policies.elastic.sizes import Size, Sizes
from mlsched.policies.reservation import could_run, gives_back, is_overdue

#: Given the jobs and the GPUs (or cores) that they may have in all: a size for each.
Share = Callable[[list[Sizes], int], list[Size]]
#: How long a job is left to show its speed, before it is resized without.
_UNMEASURED_SECONDS = 20.0
_TRIES = 6


class _NoRoom(Exception):
    """The counts fitted, and on the nodes there is no place, or no new place, for this job."""

    def __init__(self, job: Job) -> None:
        self.job = job


def resize(view: View, placement: Placement, share: Share, *, reserves: bool = False) -> Plan:
    """Starts, resizes and batch sizes of elastic jobs. Other jobs are left to the round.

    With `reserves`, so are elastic jobs that might stand in the way of a reservation.
    """
    if not view.elastic():
        return Plan()
    early, left_alone = set[str](), set[str]()
    for _ in range(_TRIES):
        try:
            return _Resizing(view, placement, reserves, early, left_alone).plan(share)
        except _NoRoom as failure:
            job = failure.job
            has_tried = job.state is State.RUNNING or job.id in early or not job.spec.is_elastic
            (left_alone if has_tried else early).add(job.id)
    return _Resizing(view, placement, reserves, early, left_alone).keep_promises()


def _is_between_sizes(job: Job) -> bool:
    return bool(job.attempts) and job.attempts[-1].stop is Reason.RESIZED


class _Resizing:
    """Room is made for the `early` jobs before any other is placed."""

    def __init__(
        self,
        view: View,
        placement: Placement,
        reserves: bool,
        early: set[str],
        left_alone: set[str],
    ) -> None:
        self._view, self._placement = view, placement
        self._reserves, self._early, self._left_alone = reserves, early, left_alone
        self._present = view.room()
        self._future = view.room()
        for job in view.stopping():
            placing.vacate(job, self._future)
        for key, node in view.stale_tasks():
            self._future.release(key, node)
        #: Whether the job has GPUs decides what it is counted in.
        self._per_node = {
            True: max((len(ledger.node.spec.gpus) for ledger in self._present), default=1),
            False: max((len(ledger.node.spec.cpus) for ledger in self._present), default=1),
        }
        self._owed = [j for j in view.elastic() if _is_between_sizes(j) and (j.attempt or j.lane)]
        #: The jobs that start ahead of one that does not fit.
        self._backfilled: set[str] = set()
        self._plan = Plan()

    def keep_promises(self) -> Plan:
        """Only the smallest size for each job that stopped to be resized."""
        for job in self._owed:
            if found := placing.place(self._shaped(job, None), self._future, self._placement):
                self._give(job, job.spec.least, found)
        return self._plan

    def _sizes(self, job: Job) -> Sizes:
        return Sizes(job, self._view, self._per_node[bool(job.spec.gpus)])

    def _may_resize(self, job: Job) -> bool:
        attempt, view = job.attempts[-1], self._view
        seen = attempt.measured or attempt.run_seconds(view.now) >= _UNMEASURED_SECONDS + (
            view.family(job).restart_seconds or 0
        )
        all_in_use = all(task.allocation.node in self._present for task in attempt.tasks)
        return seen and all_in_use and view.may_resize(job) and job.id not in self._left_alone

    def plan(self, share: Share) -> Plan:
        running = [self._sizes(job) for job in self._view.elastic() if job.state is State.RUNNING]
        movable = [sizes for sizes in running if self._may_resize(sizes.job)]
        floor = self._future.copy()
        for sizes in movable:
            self._trim(sizes.job, floor)
        admitted = list(self._admit(floor))
        sized = movable + [self._sizes(job) for job, _ in admitted if job.spec.is_elastic]
        targets: list[tuple[Sizes, Size]] = []
        cores = floor.free_cores
        for has_gpus in (True, False):
            if pool := [sizes for sizes in sized if bool(sizes.job.spec.gpus) == has_gpus]:
                spare = floor.idle_gpus if has_gpus else max(0, cores)
                chosen = share(pool, spare + sum(sizes.smallest.units for sizes in pool))
                targets += zip(pool, chosen, strict=True)
                for sizes, size in zip(pool, chosen, strict=True):
                    extra = sum(size.shape[:2]) - sum(sizes.smallest.shape[:2])
                    cores -= extra * (sizes.job.spec.cpus or 1)
        first = [e for e in admitted if not e[0].spec.is_elastic or e[0].id in self._early]
        self._carry_out(targets, first)
        for sizes in running:
            job, current = sizes.job, sizes.current
            batch = current and current.shape.batch
            if batch and batch != job.spec.batch and job.id not in self._plan.resizes:
                self._plan.batches[job.id] = batch
        return self._plan

    @staticmethod
    def _trim(job: Job, room: Room) -> None:
        spec, least = job.spec, job.spec.least
        for index, task in enumerate(job.attempts[-1].tasks):
            kept = index < least.workers or 0 <= index - spec.workers < least.servers
            if not kept and task.outcome is None:
                room.release(task.key, task.allocation.node)

    def _admit(self, floor: Room) -> Iterator[tuple[Job, tuple[Allocation, ...]]]:
        """Who fits if all are at their smallest. A job that stopped to be resized comes first."""
        view = self._view
        for job in self._owed:
            if found := self._fit(job, floor):
                yield job, found
        closed: set[str] = set()
        # Whom a later job must not get in the way of: as their turn comes, and the overdue at once.
        blocked = [
            job
            for job in (view.first_of_each_lane() if self._reserves else ())
            if is_overdue(job, view) and self._is_blocked(job, floor)
        ]
        for lane, job in view.queued(closed):
            if not floor.free_cores or view.is_full(floor):
                return
            if job.spec.is_elastic and _is_between_sizes(job):
                continue
            if job.spec.is_elastic and blocked and not gives_back(job):
                closed.add(lane)
            elif found := self._fit(job, floor):
                self._backfilled.update([job.id] * bool(blocked))
                yield job, found
            else:
                closed.add(lane)
                if self._reserves and not blocked and could_run(job, floor):
                    blocked.append(job)

    def _fit(self, job: Job, floor: Room) -> tuple[Allocation, ...] | None:
        if job.id in self._left_alone:
            return None
        return placing.place(self._shaped(job, None), floor, self._placement)

    def _is_blocked(self, job: Job, floor: Room) -> bool:
        if found := self._fit(job, floor):
            placing.unbook(job, found, floor)
        return not found and could_run(job, floor)

    def _shaped(self, job: Job, size: Size | None) -> Job:
        return self._view.after_saving(job, size.shape if size else job.spec.least)

    def _carry_out(
        self, targets: list[tuple[Sizes, Size]], first: list[tuple[Job, tuple[Allocation, ...]]]
    ) -> None:
        future = self._future
        shrinking = {s.job.id for s, size in targets if s.current and size.units < s.current.units}
        for sizes, _ in targets:
            if sizes.job.id in shrinking:
                placing.vacate(sizes.job, future)
        kept = {
            job.id: self._make_room(job, intended, targets, shrinking) for job, intended in first
        }
        for sizes, size in sorted(targets, key=lambda target: -target[1].units):
            job = sizes.job
            if sizes.current is None or job.id in shrinking:
                placing.unbook(job, kept.get(job.id, ()), future)
                if not (found := self._place(sizes, size, 0.0)):
                    raise _NoRoom(job)
                self._give(job, found[0].shape, found[1])
            elif size.restarts:
                placing.vacate(job, future)
                if found := self._place(sizes, size, sizes.speedup(sizes.current)):
                    self._give(job, found[0].shape, found[1])
                else:
                    placing.reinstate(job, future)

    def _make_room(
        self,
        job: Job,
        intended: tuple[Allocation, ...],
        targets: list[tuple[Sizes, Size]],
        shrinking: set[str],
    ) -> tuple[Allocation, ...]:
        """Book its smallest size: where it is free now, or else by shrinking who is in the way."""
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
            grown = sizes.current and sizes.current.units > sizes.smallest.units
            if grown and any(t.allocation.node in nodes for t in sizes.job.attempts[-1].tasks):
                shrinking.add(sizes.job.id)
                placing.vacate(sizes.job, future)
        if found := placing.place(least, future, self._placement):
            return found
        raise _NoRoom(job)

    def _give(self, job: Job, shape: Shape, allocations: tuple[Allocation, ...]) -> None:
        """Start it there if that is free now. If not, keep the place for it."""
        plan, start = self._plan, Start(job.id, allocations, job.id in self._backfilled, shape)
        if job.lane and not any(self._present[a.node].conflict(a) for a in allocations):
            placing.book(job, allocations, self._present)
            plan.starts.append(start)
            return
        plan.claims.append(start)
        nodes = [allocation.node for allocation in allocations]
        if job.state is State.RUNNING:
            held = sorted(task.allocation.node for task in job.attempts[-1].tasks)
            if shape[:2] == job.spec.shape[:2] and sorted(nodes) == held:
                raise _NoRoom(job)
            plan.resizes.append(job.id)
        elif job.lane:
            room, nodes = self._view.room(), list(dict.fromkeys(nodes))
            holders = (other for node in nodes for other in self._view.holders(room[node]).values())
            others = {
                j.id for j in holders if j and (j.spec.is_elastic or j.state is State.STOPPING)
            }
            wait = Wait(job.id, node=", ".join(nodes), replaces=tuple(sorted(others)))
            plan.waits.setdefault(job.lane, wait)

    def _place(
        self, sizes: Sizes, target: Size, to_beat: float
    ) -> tuple[Size, tuple[Allocation, ...]] | None:
        """Book the best size up to the target, judged by the nodes that it would really get."""
        best = None
        for size in reversed([each for each in sizes.options if each.units <= target.units]):
            if sizes.speedup(size) <= to_beat:
                break
            if found := placing.place(self._shaped(sizes.job, size), self._future, self._placement):
                placing.unbook(sizes.job, found, self._future)
                real = sizes.best(*size.shape[:2], len({allocation.node for allocation in found}))
                if sizes.speedup(real) > to_beat:
                    best, to_beat = (real, found), sizes.speedup(real)
        if best:
            placing.book(sizes.job, best[1], self._future)
        return best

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
from mlsched.policies.elastic.sizes import Size, Sizes

#: Given the jobs and the GPUs (or cores) that they may have in all: a size for each.
Share = Callable[[list[Sizes], int], list[Size]]
#: How long a job is left to show its speed, before it is resized without.
_UNMEASURED_SECONDS = 20.0


class _NoRoom(Exception):
    """The counts fitted, and the nodes do not."""


def resize(view: View, placement: Placement, share: Share) -> Plan:
    """Starts, resizes and batch sizes of elastic jobs. Other jobs are left to the round."""
    if not view.elastic():
        return Plan()
    try:
        return _Resizing(view, placement).plan(share)
    except _NoRoom:
        return Plan()


def _is_between_sizes(job: Job) -> bool:
    return bool(job.attempts) and job.attempts[-1].stop is Reason.RESIZED


class _Resizing:
    def __init__(self, view: View, placement: Placement) -> None:
        self._view, self._placement = view, placement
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
        self._plan = Plan()

    def _sizes(self, job: Job) -> Sizes:
        return Sizes(job, self._view, self._per_node[bool(job.spec.gpus)])

    def _may_resize(self, job: Job) -> bool:
        attempt, view = job.attempts[-1], self._view
        seen = attempt.measured or attempt.run_seconds(view.now) >= _UNMEASURED_SECONDS + (
            view.family(job).restart_seconds or 0
        )
        all_in_use = all(task.allocation.node in self._present for task in attempt.tasks)
        return seen and all_in_use and view.may_resize(job)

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
        self._carry_out(targets, [each for each in admitted if not each[0].spec.is_elastic])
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
        owed = [j for j in self._view.elastic() if _is_between_sizes(j) and (j.attempt or j.lane)]
        for job in owed:
            if found := placing.place(self._shaped(job, None), floor, self._placement):
                yield job, found
        closed: set[str] = set()
        for lane, job in self._view.queued(closed):
            if not floor.free_cores or self._view.is_full(floor):
                return
            if job.spec.is_elastic and _is_between_sizes(job):
                continue
            if found := placing.place(self._shaped(job, None), floor, self._placement):
                yield job, found
            else:
                closed.add(lane)

    def _shaped(self, job: Job, size: Size | None) -> Job:
        shaped = job.shaped(size.shape if size else job.spec.least)
        if (
            job.attempt
            and not job.storage
            and job.attempt.tasks[0].allocation.node in self._present
        ):
            # What it saves as it stops will be there.
            shaped.storage = self._present[job.attempt.tasks[0].allocation.node].node.spec.storage
        return shaped

    def _carry_out(
        self, targets: list[tuple[Sizes, Size]], rigid: list[tuple[Job, tuple[Allocation, ...]]]
    ) -> None:
        future = self._future
        shrinking = {
            s.job.id: (s, size) for s, size in targets if s.current and size.units < s.current.units
        }
        for sizes, _ in shrinking.values():
            placing.vacate(sizes.job, future)
        for job, intended in rigid:
            if placing.place(job, future, self._placement):
                continue
            nodes = {allocation.node for allocation in intended}
            for sizes, size in targets:
                held = sizes.job.attempts[-1].tasks if sizes.current else []
                grown = sizes.current and sizes.current.units > sizes.smallest.units
                if (
                    grown
                    and sizes.job.id not in shrinking
                    and any(t.allocation.node in nodes for t in held)
                ):
                    shrinking[sizes.job.id] = (sizes, size)
                    placing.vacate(sizes.job, future)
            if not placing.place(job, future, self._placement):
                raise _NoRoom
        for sizes, size in sorted(targets, key=lambda target: -target[1].units):
            job = sizes.job
            if sizes.current is None or job.id in shrinking:
                self._settle(sizes, size)
            elif size.restarts:
                placing.vacate(job, future)
                if self._place(sizes, size, sizes.speedup(sizes.current)):
                    self._plan.resizes.append(job.id)
                else:
                    placing.reinstate(job, future)

    def _settle(self, sizes: Sizes, target: Size) -> None:
        """Place a job that holds nothing in the room to come."""
        job = sizes.job
        if not (found := self._place(sizes, target, 0.0)):
            if job.state is State.RUNNING:
                raise _NoRoom
            return
        size, allocations = found
        if job.state is State.RUNNING:
            self._plan.resizes.append(job.id)
        elif job.lane and not any(self._present[a.node].conflict(a) for a in allocations):
            placing.book(job, allocations, self._present)
            self._plan.starts.append(Start(job.id, allocations, shape=size.shape))
        elif job.lane:
            nodes = dict.fromkeys(allocation.node for allocation in allocations)
            holders = (self._view.holders(self._view.room()[node]).values() for node in nodes)
            others = sorted(
                {
                    j.id
                    for each in holders
                    for j in each
                    if j and (j.spec.is_elastic or j.state is State.STOPPING)
                }
            )
            self._plan.waits.setdefault(
                job.lane, Wait(job.id, node=", ".join(nodes), replaces=tuple(others))
            )
            self._plan.claims.append(Start(job.id, allocations, shape=size.shape))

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

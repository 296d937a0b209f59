"""Preemption: evicting as few running jobs as will let a waiting job start."""

from collections.abc import Sequence

from mlsched.model.job import Allocation, Job, State
from mlsched.model.plan import Wait
from mlsched.scheduling.lifecycle import eviction
from mlsched.scheduling.passes.order import Order
from mlsched.scheduling.passes.victims import GivesWay, Victims
from mlsched.scheduling.resources import placing
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.placing import Admits, Placement
from mlsched.scheduling.view import View


class PreemptionPlan:
    """Tracks the capacity as it will be once stopping jobs and this pass's victims are gone."""

    def __init__(
        self,
        view: View,
        capacity: Capacity,
        placement: Placement,
        order: Order,
        gives_way: GivesWay | None,
        leaving: list[Job],
    ) -> None:
        self._view, self._present, self._placement = view, capacity, placement
        self._order, self._leaving = order, leaving
        self._stale = view.stale_tasks()
        self._future: Capacity | None = None
        self._claims: list[tuple[Job, tuple[Allocation, ...], Admits | None]] = []
        self.evicted: dict[str, Job] = {}
        #: Those of them that are to be suspended.
        self.suspended: set[str] = set()
        self._victims = Victims(view, order, gives_way, {job.id for job in leaving}, self.evicted)
        #: Victims whose own turn in the order has not come yet.
        self._pending: list[Job] = []

    def note_started(self, job: Job, allocations: Sequence[Allocation]) -> None:
        """Note a job that starts now."""
        if self._future:
            placing.book(job, allocations, self._future)

    def might_help(self, job: Job) -> bool:
        """Whether any job is stopping, or any running job ranks below this one."""
        return bool(self._leaving or self._stale or self.evicted) or self._victims.any_behind(job)

    def claim(self, job: Job, overdue: bool = False, admits: Admits | None = None) -> Wait | None:
        is_changing = self._leaving or self._stale or self.evicted
        idle_gpus = (self._capacity() if is_changing else self._present).idle_gpus
        lacking = placing.idle_gpus_needed(job.spec) - idle_gpus
        if job.state is State.SUSPENDED:
            if (borrowers := self._victims.borrowers(job, overdue, self._present)) is None:
                return None
            candidates = borrowers
        elif self._view.running_count <= self._view.budget.victims:
            candidates = self._victims.everywhere(job, overdue, lacking)
        else:
            candidates = self._victims.on_few_nodes(job, overdue, self._present, self._capacity)
        if not (candidates or is_changing) or lacking > sum(c.spec.total_gpus for c in candidates):
            return None
        allocations = self._clear(job, candidates, admits, may_suspend=True)
        if not allocations and job.spec.mem_mib and not all(map(eviction.saves, candidates)):
            # It may need their memory, which only a restart frees.
            allocations = self._clear(job, candidates, admits, may_suspend=False)
        if not allocations:
            return None
        # Book it in the present too, so that no later job takes the part that is already free.
        placing.book(job, allocations, self._present)
        self._claims.append((job, allocations, admits))
        self._order.note(job, 1)
        nodes = dict.fromkeys(allocation.node for allocation in allocations)
        replaces = sorted(
            other.id
            for other in (*self._leaving, *self.evicted.values())
            if any(task.allocation.node in nodes for task in other.attempts[-1].tasks)
        )
        return Wait(job.id, node=", ".join(nodes), replaces=tuple(replaces) or ("a stale attempt",))

    def claimed_by(self, job: Job) -> tuple[Allocation, ...]:
        return next(place for other, place, _ in reversed(self._claims) if other.id == job.id)

    def nodes_being_cleared(self) -> set[str]:
        tasks = (task for job in self._leaving for task in job.attempts[-1].tasks)
        return {task.allocation.node for task in tasks if task.outcome is None} | {
            node for _, node in self._stale
        }

    def reconsider(self, rank: float) -> None:
        """Let each victim that ranks ahead of `rank` stay after all, or claim another place."""
        while self._pending and self._future:
            job = max(self._pending, key=self._order.rank)
            if self._order.rank(job) < rank:
                return
            self._pending = [other for other in self._pending if other is not job]
            if placing.can_stay(job, self._future):
                placing.reinstate(job, self._future)
            elif not self._rearrange_around(job, self._future):
                if job.id not in self.suspended:
                    self.claim(job)
                continue
            del self.evicted[job.id]
            self.suspended.discard(job.id)
            self._order.note(job, 1)

    def _rearrange_around(self, job: Job, future: Capacity) -> bool:
        """Let a victim stay, if the jobs that claimed its devices fit elsewhere."""
        if not placing.might_fit(job.spec, future):
            return False
        trial, moved = future.copy(), []
        for other, allocations, _ in self._claims:
            placing.unbook(other, allocations, trial)
        if not placing.can_stay(job, trial):
            return False
        placing.reinstate(job, trial)
        for other, _, admits in self._claims:
            if not (found := placing.place(other, trial, self._placement, admits)):
                return False
            moved.append((other, found, admits))
        for (other, before, _), (_, after, _) in zip(self._claims, moved, strict=True):
            placing.unbook(other, before, self._present)
            placing.book(other, after, self._present)
        self._future, self._claims = trial, moved
        return True

    def _capacity(self) -> Capacity:
        if self._future is None:
            self._future = self._present.copy()
            for job in self._leaving:
                placing.vacate(job, self._future)
            for key, node in self._stale:
                self._future.release(key, node)
        return self._future

    def _clear(
        self, job: Job, candidates: list[Job], admits: Admits | None, may_suspend: bool
    ) -> tuple[Allocation, ...] | None:
        """Evict the lowest-ranked jobs until the job fits, and then spare each that can stay."""
        capacity, victims = self._capacity(), list[Job]()
        view, suspended = self._view, set[str]()
        allowed = filter(view.may_preempt, candidates)
        while not (allocations := placing.place(job, capacity, self._placement, admits)):
            if (victim := next(allowed, None)) is None:
                for victim in victims:
                    placing.reinstate(victim, capacity)
                return None
            if eviction.would_be_suspended(victim, view.now) and (
                may_suspend or not view.may_restart(victim)
            ):
                suspended.add(victim.id)
            placing.vacate(victim, capacity, victim.id in suspended)
            victims.append(victim)
        for victim in reversed(victims):
            if placing.can_stay(victim, capacity):
                placing.reinstate(victim, capacity)
                continue
            if (
                victim is not victims[-1]
                and placing.idle_gpus_needed(victim.spec) <= capacity.idle_gpus
            ):
                placing.unbook(job, allocations, capacity)
                placing.reinstate(victim, capacity)
                if narrower := placing.place(job, capacity, self._placement, admits):
                    allocations = narrower
                    continue
                placing.vacate(victim, capacity, victim.id in suspended)
                placing.book(job, allocations, capacity)
            self.evicted[victim.id] = victim
            self.suspended |= suspended & {victim.id}
            self._pending.append(victim)
            self._order.note(victim, -1)
        return allocations

"""Reserving nodes for the first job that cannot start, backfill, and explaining waits."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import islice

from mlsched.model.job import Allocation, Job, State
from mlsched.model.plan import Obstacle, Wait
from mlsched.scheduling.lifecycle import eviction
from mlsched.scheduling.queue import split_class
from mlsched.scheduling.resources import placing
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.fit import permanent_obstacle
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.resources.placing import Admits, Placement
from mlsched.scheduling.view import View

#: A job may backfill on a prediction if it has at most this chance of delaying the reservation.
RISK = 0.1


def is_overdue(job: Job, view: View, idle_seconds: float = 0.0) -> bool:
    """Whether the job has waited for as long as serving it would delay its owner's other jobs.

    They are delayed by its own work, and while its hardware is gathered for `idle_seconds`.
    """
    settings, waited = view.settings, job.waited_seconds(view.now)
    if waited < settings.least_wait_seconds:
        return False
    if settings.reserve_after_seconds is not None or view.was_overdue(job):
        return True
    device_seconds = job.spec.devices * (view.outlook(job).mean_seconds + idle_seconds / 2)
    delay = view.delay_seconds(job, device_seconds, within_seconds=idle_seconds)
    return waited >= settings.patience * delay or view.has_waited_longest(job)


def _has_waited(job: Job, view: View) -> bool:
    """Between users, fair share has already weighed who should wait."""
    return job.waited_seconds(view.now) >= view.settings.least_wait_seconds


def has_node_for(job: Job, nodes: Iterable[NodeInfo]) -> bool:
    return not all(permanent_obstacle(job, node) for node in nodes)


def could_run(job: Job, capacity: Capacity) -> bool:
    return placing.within_quota(job, capacity) and has_node_for(job, capacity)


def _size(job: Job) -> tuple[int, int, int]:
    spec = job.spec
    return spec.total_gpus, spec.task_count * (spec.cpus or 1), spec.mem_mib or 0


def starved_job(
    job: Job, view: View, capacity: Capacity, by_user: bool, served: set[str]
) -> Job | None:
    """The oldest overdue job that is larger than `job` and no less urgent, if there is one."""
    rivals = [
        other
        for other in view.first_of_each_class(job.user if by_user else None)
        if other.spec.urgency >= job.spec.urgency
    ]
    if by_user and (kept := view.reserved_for()) and kept.user != job.user:
        rivals.append(kept)  # it keeps the turn in which it got the reservation
    size = _size(job)
    starved = (
        other
        for other in rivals
        if _size(other) > size
        and other.id not in served
        and (is_overdue(other, view) if other.user == job.user else _has_waited(other, view))
        and could_run(other, capacity)
    )
    return min(starved, key=lambda other: other.submitted_at, default=None)


class Reservation:
    """The nodes kept for one waiting job. They are computed only when first needed."""

    def __init__(self, job: Job, view: View, capacity: Capacity, placement: Placement) -> None:
        self.job = job
        self._view, self._placement = view, placement
        #: Modified into the capacity as it will be when the job can start.
        self._future = capacity
        #: Whether it has been found to hold against its owner's jobs. It then stays so, or
        #: the queue that builds up behind it would undo it half-way.
        self.has_become_firm = False
        #: The jobs that must end before it can start.
        self._awaited: dict[str, Job] = {}

    @cached_property
    def _earliest_start(self) -> tuple[float, tuple[str, ...]]:
        # Try a few nodes at a time, the emptiest first. Reserved nodes grow emptier, so the choice
        # is stable from pass to pass.
        nodes = (one for one in self._future.emptiest() if not permanent_obstacle(self.job, one))
        while some := list(islice(nodes, self.job.spec.task_count + self._view.budget.spare_nodes)):
            if (earliest := self._earliest_start_on(some))[1]:
                return earliest
        return math.inf, ()

    def _earliest_start_on(self, nodes: Iterable[NodeInfo]) -> tuple[float, tuple[str, ...]]:
        """Release tasks, soonest end first, until the job fits. Return that time and the nodes."""
        job, view, future = self.job, self._view, self._future
        ends = []
        for node_info in nodes:
            if node_info.allocations and not permanent_obstacle(job, node_info):
                # Among jobs of unknown length, count on the node with the fewest, and there on
                # those that hold what is scarce.
                for key, holder in view.holders(node_info).items():
                    if holder and (holder.spec.persistent or holder.state is State.SUSPENDED):
                        continue  # it is not going to end, so nodes kept for it would stay idle
                    scarce = len(node_info.allocations[key].gpu_slots) if job.spec.gpus else 0
                    tasks = len(node_info.allocations)
                    ends.append((_end(holder, view), tasks, node_info.name, -scarce, key, holder))
        for end, _, node, _, key, holder in sorted(ends):
            future.release(key, node)
            self._awaited |= {holder.id: holder} if holder else {}
            if allocations := placing.place(job, future, self._placement):
                placing.unbook(job, allocations, future)
                return end, tuple(dict.fromkeys(each.node for each in allocations))
        return math.inf, ()

    @property
    def start_at(self) -> float:
        """When the job can start; infinite if that depends on a job of unknown length."""
        return self._earliest_start[0]

    @property
    def nodes(self) -> tuple[str, ...]:
        return self._earliest_start[1]

    @cached_property
    def _likely_seconds(self) -> float:
        """The predicted time until the job can start."""
        return max(map(self._view.median_seconds, self._awaited_jobs()), default=0.0)

    @cached_property
    def _window_seconds(self) -> float:
        """The same without backfilled jobs, or each wrong prediction would let more of them in."""
        jobs = (j for j in self._awaited_jobs() if j.attempt and not j.attempt.backfilled)
        return max(map(self._view.median_seconds, jobs), default=0.0)

    def _awaited_jobs(self) -> Iterable[Job]:
        return self._awaited.values() if self.nodes else ()

    @cached_property
    def _is_firm(self) -> bool:
        """Whether it is kept against its owner's own jobs."""
        job, view = self.job, self._view
        self.has_become_firm = is_overdue(job, view) and is_overdue(job, view, self._likely_seconds)
        return self.has_become_firm

    def _would_give_way(self, job: Job) -> bool:
        """Whether a job that starts on the reserved nodes could be preempted from them later."""
        if not job.spec.preemptible or is_safely_preemptible(job):
            return job.spec.preemptible
        if job.spec.mem_mib and self.job.spec.mem_mib:
            return False  # a suspended job keeps its memory
        return self._have_all_given_way

    @cached_property
    def _have_all_given_way(self) -> bool:
        """Only a try shows whether a job can be suspended. After one fails, no more come in."""
        return all(
            eviction.would_be_suspended(each, self._view.now) or eviction.saves(each)
            for each in self._awaited_jobs()
            if each.spec.preemptible and each.attempt
        )

    def is_harmless(self, job: Job) -> bool:
        """Whether the job may use reserved nodes freely, because it can be preempted from them."""
        return job.spec.time_seconds is None and self._would_give_way(job)

    def admits(self, job: Job, allocation: Allocation) -> bool:
        return (
            allocation.node not in self.nodes
            or self._ends_in_time(job)
            or self._tolerates(job)
            or self._is_spare(job, (allocation,), keep=False)
        )

    def place_around(
        self, job: Job, capacity: Capacity, admits: Admits | None
    ) -> tuple[tuple[Allocation, ...] | None, bool]:
        """Place a later job, off the reserved nodes if possible. Also return if it may delay."""
        placement = self._placement
        if self.is_harmless(job):
            return placing.place(job, capacity, placement, admits), True
        elsewhere = placing.both(lambda a: a.node not in self.nodes, admits)
        if found := placing.place(job, capacity, placement, elsewhere):
            return found, False
        found = placing.place(
            job, capacity, placement, placing.both(partial(self.admits, job), admits)
        )
        if not found or self._ends_in_time(job) or self._is_spare(job, found, keep=True):
            return found, False
        if self._tolerates(job):
            return found, True
        placing.unbook(job, found, capacity)  # each task was spare, but not all together
        return None, False

    def _is_spare(self, job: Job, allocations: tuple[Allocation, ...], keep: bool) -> bool:
        """Whether the reserved job would still fit on its nodes beside these allocations."""
        trial = self._future.copy()
        placing.book(job, allocations, trial)
        spare = placing.place(self.job, trial, self._placement, lambda a: a.node in self.nodes)
        if spare and keep:
            placing.book(job, allocations, self._future)
        return bool(spare)

    def _ends_in_time(self, job: Job) -> bool:
        """Whether the job's time limit ends it before the reserved start. No estimate counts."""
        limit = job.spec.time_seconds
        return limit is not None and self._view.now + limit <= self.start_at < math.inf

    def _tolerates(self, job: Job) -> bool:
        """Whether a job may go ahead although nobody can say that it will be gone in time."""
        view, kept = self._view, self.job
        if job.state is State.SUSPENDED:
            return True  # the reserved job may need its memory, which it frees only by ending
        is_owed = kept.state is State.SUSPENDED
        is_firm = is_owed or (self._is_firm if job.user == kept.user else _has_waited(kept, view))
        if job.spec.time_seconds is None or self.start_at == math.inf:
            if not is_firm or self._would_give_way(job):
                return True
        elif not is_firm and _has_waited(kept, view):
            return True  # declaring a limit should not cost a job days
        if view.has_waited_longest(kept):
            return False
        return view.chance_of_lasting(job, self._window_seconds) <= RISK


def is_safely_preemptible(job: Job) -> bool:
    return job.spec.preemptible and eviction.saves(job)


def _end(job: Job | None, view: View) -> float:
    remaining = view.remaining_seconds(job) if job else 0
    return math.inf if remaining is None else view.now + remaining


def explain(
    job: Job,
    job_class: str,
    view: View,
    capacity: Capacity,
    kept: Reservation | None,
    lender: Callable[[Job, Allocation], str | None] = lambda job, allocation: None,
) -> Wait:
    """Why a job that the pass could not place waits. Equal demands share a memoized answer."""
    if not view.explains:
        return Wait(job.id)
    is_its_own = kept is not None and kept.job.id == job.id
    holders: list[str] = []

    def refusal(allocation: Allocation) -> Obstacle | None:
        is_refused = kept and not is_its_own and not kept.admits(job, allocation)
        if holder := kept.job.id if kept and is_refused else lender(job, allocation):
            holders.append(holder)
        return Obstacle.RESERVED if holder else None

    found = {} if view.budget.memo is None or is_its_own else view.budget.memo
    case = ("obstacles", split_class(job_class)[1], capacity.access(job.user))
    if case not in found:
        counts = placing.obstacles(job, capacity, refusal)
        absent = {Obstacle.NODE_DOWN: view.absent_nodes} if view.absent_nodes else {}
        found[case] = counts | absent, holders[0] if holders else None
    obstacles, holder = found[case]
    return Wait(job.id, obstacles, reserved_for=holder)

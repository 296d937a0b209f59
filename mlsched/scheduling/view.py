"""What a policy sees, and what it must provide."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Protocol

from msgspec.structs import replace

from mlsched.model.family import Family
from mlsched.model.job import Allocation, Job, Priority
from mlsched.model.plan import Plan, Promise
from mlsched.model.settings import Settings
from mlsched.model.spec import Shape
from mlsched.scheduling.budget import UNLIMITED, Budget
from mlsched.scheduling.lifecycle import eviction, gpu_memory
from mlsched.scheduling.predict.remaining import (
    limit_seconds,
    remaining_seconds,
    seconds_at_own_speed,
)
from mlsched.scheduling.predict.survival import Outlook
from mlsched.scheduling.resources import suspended
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.gpu_types import GpuTypes
from mlsched.scheduling.resources.node_info import NodeInfo, type_of
from mlsched.scheduling.state import ClusterState

_NO_HISTORY = Family()


class View:
    """The cluster at one moment: specs, reports so far, and the history of finished jobs.

    A policy changes nothing that it reaches through a view. `capacity` gives it a copy.
    """

    def __init__(
        self,
        state: ClusterState,
        now: float,
        explains: bool = True,
        budget: Budget = UNLIMITED,
    ) -> None:
        self._state = state
        self.settings = state.settings
        self.accounts = state.accounts
        self.now = now
        #: Whether anyone will read why each job waits.
        self.explains = explains
        self.budget = budget
        self._may_preempt: dict[str, bool] = {}

    def capacity(self) -> Capacity:
        """The nodes that take jobs, to try bookings in."""
        capacity = self._state.capacity(self.now).copy()
        if quotas := self._state.roster.quotas:
            capacity.allowances = self.accounts.allowances(quotas.items())
        return capacity

    @property
    def gpu_types(self) -> GpuTypes:
        return self._state.gpu_types

    def gpu_type_of(self, allocations: Iterable[Allocation]) -> str | None:
        return type_of(allocations, self._state.node_infos)

    @property
    def queue_length(self) -> int:
        return len(self._state.queue)

    @property
    def running_count(self) -> int:
        return len(self._state.active)

    @property
    def absent_nodes(self) -> int:
        return len(self._state.node_infos) - len(self._state.capacity(self.now))

    def troubled(self) -> list[NodeInfo]:
        """The nodes that jobs should leave: overloaded or drained ones."""
        state = self._state
        return [state.node_infos[name] for name in sorted(state.contended | state.draining)]

    def after_saving(self, job: Job, shape: Shape) -> Job:
        """A copy of the job at `shape`, tied to its tasks' storage and to cards that hold it."""
        later = job.shaped(shape)
        if job.attempt:
            node_infos = (self._state.node_infos.get(t.allocation.node) for t in job.attempt.tasks)
            storages = {rank: one.node.spec.storage for rank, one in enumerate(node_infos) if one}
            later.storage, later.task_storage = storages.pop(0, None), job.task_storage | storages
            if len(self.gpu_types) > 1:
                used = gpu_memory.used_mib(job.attempt, self._state.node_infos)
                later.spec = replace(later.spec, least_card_mib=max(used, job.spec.least_card_mib))
        return later

    def elastic(self) -> Collection[Job]:
        return self._state.elastic.values()

    def unfinished(self) -> dict[str, Job]:
        """The unfinished jobs by id, oldest first."""
        return self._state.jobs

    def queued(self, closed: set[str]) -> Iterator[tuple[str, Job]]:
        return self._state.queue.in_order(closed)

    def queued_in(self, job_class: str, most: int, closed: set[str]) -> Iterator[tuple[str, Job]]:
        return islice(self._state.queue.in_order(closed, [job_class]), most)

    @property
    def class_count(self) -> int:
        return len(self._state.queue.job_classes)

    def waiting_users(self) -> Collection[str]:
        return self._state.queue.users

    def queued_of(self, user: str, closed: set[str]) -> Iterator[tuple[str, Job]]:
        return self._state.queue.in_order(closed, self._state.queue.users[user])

    def users_with_persistent_jobs_waiting(self) -> set[str]:
        return {job.user for job in self._state.persistent.values() if job.job_class}

    def promised(self) -> list[tuple[Job, Promise]]:
        state = self._state
        return [
            (state.jobs[i], promise) for i, promise in state.promised.items() if i in state.queue
        ]

    def is_promised(self, job: Job) -> bool:
        return job.id in self._state.promised

    def reserved_for(self, seconds: float = 0.0) -> Job | None:
        """The queued job that holds the reservation, if it has held it for at least `seconds`."""
        state, job_id = self._state, self._state.reserved_for or ""
        is_kept = job_id in state.queue and self.now - state.reserved_since >= seconds
        return state.jobs[job_id] if is_kept else None

    def first_of_each_class(self, user: str | None = None) -> list[Job]:
        queue = self._state.queue
        return [
            queue.head(job_class)
            for job_class in (sorted(queue.users[user]) if user else queue.job_classes)
        ]

    def first_of(self, job_class: str) -> Job:
        return self._state.queue.head(job_class)

    def classes_by_demand(self) -> Mapping[str, set[str]]:
        return self._state.queue.demands

    def is_full(self, capacity: Capacity) -> bool:
        """Whether a quick check shows that no queued job fits."""
        return not capacity.free_cores or not (
            capacity.idle_gpus or self._state.queue.needing_no_idle_gpu
        )

    def weakest(self, user: str | None = None) -> Iterator[Job]:
        """The preemptible jobs that hold resources, from the lowest priority up."""
        return self._state.preemptible.weakest_first(user)

    def in_rotation(self, most: int) -> list[Job]:
        """Some of the preemptible jobs that hold resources, and others a second later."""
        start = int(self.now) % max(1, math.ceil(len(self._state.preemptible) / most)) * most
        return list(islice(self.weakest(), start, start + most))

    def stopping(self) -> list[Job]:
        return list(self._state.stopping.values())

    def stale_tasks(self) -> list[tuple[str, str]]:
        """The key and node of each task that was given up, and is being killed."""
        node_infos = self._state.node_infos
        return [
            (key, n) for n in sorted(self._state.with_stale) for key in node_infos[n].node.stale
        ]

    def holders(self, node_info: NodeInfo) -> dict[str, Job | None]:
        """The job of each allocation on the node, by task key; None for a stale task."""
        jobs, stale = self._state.jobs, node_info.node.stale
        return {
            key: None if key in stale else jobs[key.rsplit(".", 2)[0]]
            for key in node_info.allocations
        }

    def family(self, job: Job) -> Family:
        return self._state.families.get(job.family, _NO_HISTORY)

    def remaining_seconds(self, job: Job) -> float | None:
        return remaining_seconds(job, self.family(job), self.now)

    def outlook(self, job: Job) -> Outlook:
        """The time that the job still needs, by its own progress or else by jobs like it."""
        limit = limit_seconds(job, self.now)
        if (own := seconds_at_own_speed(job)) is not None:
            return Outlook(*[own if limit is None else min(own, limit)] * 2)
        return self._state.lengths.survival(job).outlook(job.run_seconds(self.now), limit)

    def median_seconds(self, job: Job) -> float:
        if (known := self.remaining_seconds(job)) is not None and job.progress.seconds_per_step:
            return known
        likely = self._state.lengths.survival(job).median_seconds(job.run_seconds(self.now))
        return min(likely, limit_seconds(job, self.now) or math.inf)

    def chance_of_lasting(self, job: Job, seconds: float) -> float:
        """The chance that a job which starts now still runs after this long; 1 if unknown."""
        if (limit := limit_seconds(job, self.now)) is not None and limit <= seconds:
            return 0.0
        if (own := seconds_at_own_speed(job)) is not None:
            return float(own > seconds)
        if not self._state.lengths.is_familiar(job):
            return 1.0
        survival, ran = self._state.lengths.survival(job), job.run_seconds(self.now)
        return survival.beyond(ran + seconds) / (survival.beyond(ran) or 1.0)

    def delay_seconds(self, job: Job, device_seconds: float, within_seconds: float = 0.0) -> float:
        """The total by which so much use of GPUs, or else cores, delays its owner's other jobs.

        Those are the queued ones, and those that come within this time at the rate so far.
        """
        gpus, cores = self.accounts.capacity
        others: float = self._state.queue.lengths[job.user] - (job.job_class is not None)
        if within_seconds:
            since = self._state.counters[job.user].highest - job.number
            others += within_seconds * since / max(1.0, self.now - job.submitted_at)
        return others * device_seconds / max(1, gpus if job.spec.gpus else cores)

    def was_overdue(self, job: Job) -> bool:
        return job.id in self._state.overdue

    def has_waited_longest(self, job: Job) -> bool:
        """Whether it goes first. After twice `auto.long_wait`, every job does."""
        is_too_long = job.waited_seconds(self.now) >= 2 * self.settings.long_wait_seconds
        return is_too_long or self._state.long_waits.goes_first(job)

    def preemptible_share(self, user: str) -> float:
        return self._state.lengths.preemptible_share(user)

    def migrating(self) -> list[tuple[Job, tuple[str, ...]]]:
        """The jobs that have just stopped to migrate, with the node of each task."""
        state = self._state
        return [(state.jobs[i], to) for i, to in state.destinations.items() if i in state.queue]

    def moving(self) -> list[tuple[Job, str]]:
        """The jobs that have stopped to move to another type of GPU, with that type."""
        state = self._state
        return [(state.jobs[i], to) for i, to in state.moves.items() if i in state.queue]

    def may_preempt(self, job: Job) -> bool:
        if (may := self._may_preempt.get(job.id)) is None:
            may = eviction.may_preempt(job, self.settings, self._state.node_infos, self.now)
            self._may_preempt[job.id] = may
        return may

    def may_restart(self, job: Job) -> bool:
        return eviction.may_restart(job, self.settings, self.now)

    def copy_seconds(self, job: Job) -> float:
        """What suspending and resuming a running job would cost; 0 if it would be restarted."""
        if not eviction.would_be_suspended(job, self.now):
            return 0.0
        return suspended.copy_seconds(job, self._state.node_infos)

    def suspended(self) -> Collection[Job]:
        return self._state.suspended.values()

    @property
    def has_bookings(self) -> bool:
        return bool(self._state.booked)

    @property
    def has_suspended(self) -> bool:
        return bool(self._state.suspended)

    def may_resize(self, job: Job) -> bool:
        return eviction.may_resize(job, self.settings, self.now)


class Policy(Protocol):
    @property
    def model(self) -> str | None:
        """The name of the trained model that it runs, if any."""

    def applied_to(self, settings: Settings) -> Settings:
        """The settings, with any that the policy has been tuned to."""

    def priority(self, job: Job, view: View) -> Priority:
        """The job's rank; higher goes first.

        It is asked when the job is queued, starts or reports, and at the answer's `until`.
        """

    def plan(self, view: View) -> Plan:
        """What to start and to preempt now."""

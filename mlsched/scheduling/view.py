"""What a policy sees, and what it must provide."""

from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Protocol

from mlsched.model.family import Family
from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan, Promise
from mlsched.model.spec import Shape
from mlsched.scheduling.budget import UNLIMITED, Budget
from mlsched.scheduling.lifecycle import eviction
from mlsched.scheduling.predict.remaining import remaining_seconds
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.node_info import NodeInfo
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

    def capacity(self) -> Capacity:
        """The nodes that take jobs, to try bookings in."""
        capacity = self._state.capacity(self.now).copy()
        if quotas := self._state.roster.quotas:
            capacity.allowances = self.accounts.allowances(quotas.items())
        return capacity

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
        """A copy of the job at `shape`, tied to the storage on which its tasks will save."""
        later = job.shaped(shape)
        if job.attempt:
            node_infos = (self._state.node_infos.get(t.allocation.node) for t in job.attempt.tasks)
            storages = {rank: one.node.spec.storage for rank, one in enumerate(node_infos) if one}
            later.storage, later.task_storage = storages.pop(0, None), job.task_storage | storages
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

    def may_preempt(self, job: Job) -> bool:
        return eviction.may_preempt(job, self.settings, self.now)

    def may_resize(self, job: Job) -> bool:
        return eviction.may_resize(job, self.settings, self.now)


class Policy(Protocol):
    @property
    def model(self) -> str | None:
        """The name of the trained model that it runs, if any."""

    def priority(self, job: Job, view: View) -> Priority:
        """The job's rank; higher goes first.

        It is asked when the job is queued, starts or reports, and at the answer's `until`.
        """

    def plan(self, view: View) -> Plan:
        """What to start and to preempt now."""

"""Everything that the scheduler knows, and what has changed since it last committed."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from mlsched.model import ids, ports
from mlsched.model.arrays import ArrayRecord
from mlsched.model.assignment import Assignment
from mlsched.model.family import Family
from mlsched.model.job import Job, State, Task
from mlsched.model.members import Roster
from mlsched.model.node import Node, NodeState
from mlsched.model.plan import Promise, Wait
from mlsched.model.settings import Settings
from mlsched.model.shares import Amount, FairShares
from mlsched.model.submission import JobCounter
from mlsched.registry import PROFILERS
from mlsched.scheduling.budget import UNLIMITED
from mlsched.scheduling.long_waits import LongWaits
from mlsched.scheduling.predict.lengths import Lengths
from mlsched.scheduling.queue import LiveArray, Queue, RankingSchedule, Running
from mlsched.scheduling.resources.accounts import Accounts, allocated
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.gpu_types import GpuTypes, survey
from mlsched.scheduling.resources.meter import Meter
from mlsched.scheduling.resources.node_info import NodeInfo

#: With more nodes than this, those that come up or fall silent within a second count together.
_MANY_NODES = 500


@dataclass
class Changes:
    """Records to write, by name. None deletes one."""

    jobs: dict[str, Job] = field(default_factory=dict)
    nodes: dict[str, Node | None] = field(default_factory=dict)
    #: By (node, task key).
    assignments: dict[tuple[str, str], Assignment | None] = field(default_factory=dict)
    waits: dict[str, Wait | None] = field(default_factory=dict)
    families: dict[str, Family | None] = field(default_factory=dict)
    counters: dict[str, JobCounter] = field(default_factory=dict)
    arrays: dict[str, ArrayRecord] = field(default_factory=dict)
    #: To be added to the record of use: who held how much, from when until when.
    charges: list[tuple[str, Amount, float, float]] = field(default_factory=list)
    #: And what stop rules have saved: whose, how much, when, and for how many seconds.
    savings: list[tuple[str, Amount, float, float]] = field(default_factory=list)
    #: And what the meter has summed, by day, user and kind.
    measured: dict[tuple[int, str, str], float] = field(default_factory=dict)
    fair_shares: FairShares | None = None
    #: The jobs whose webhooks are due. For an array, its last job stands in.
    webhooks: list[Job] = field(default_factory=list)
    #: The jobs that have become idle, each with whom to tell.
    idle_notices: list[tuple[str, str]] = field(default_factory=list)
    #: The new settings, if an admin has chosen another policy.
    settings: Settings | None = None
    #: With them, the name of the policy's model, and its file unless it is the one that ships.
    model: str | None = None
    weights: bytes = b""


@dataclass
class Records:
    """What outlives a scheduler. Everything else is rebuilt from it."""

    #: Unfinished jobs only.
    jobs: list[Job] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    waits: dict[str, Wait] = field(default_factory=dict)
    families: dict[str, Family] = field(default_factory=dict)
    counters: dict[str, JobCounter] = field(default_factory=dict)
    roster: Roster = field(default_factory=Roster)
    #: Only arrays with unfinished jobs.
    arrays: dict[str, ArrayRecord] = field(default_factory=dict)
    fair_shares: FairShares = field(default_factory=FairShares)


class ClusterState:
    def __init__(self, settings: Settings, records: Records) -> None:
        self.settings = settings
        oldest_first = sorted(records.jobs, key=lambda job: job.serial)
        self.jobs = {job.id: job for job in oldest_first}
        self.roster = records.roster
        self.node_infos = {node.spec.name: NodeInfo(node, self.roster) for node in records.nodes}
        self.waits = records.waits
        self.families = records.families
        self.counters = records.counters
        self.arrays = {name: LiveArray(record) for name, record in records.arrays.items()}
        self.accounts = Accounts(records.fair_shares, settings.half_life_seconds)
        self.lengths = Lengths(self.families, settings.recall_seconds)
        self.long_waits = LongWaits(self.accounts)
        #: For each job that is migrating, the node that each of its tasks is to get.
        self.destinations: dict[str, tuple[str, ...]] = {}
        #: For each job that is moving to another type of GPU, that type.
        self.moves: dict[str, str] = {}
        #: The largest job that has had a reservation, until it starts.
        self.reserved_for: str | None = None
        self.reserved_since = 0.0
        #: The queued jobs whose reservations have been kept against their owners' other jobs.
        self.overdue: set[str] = set()
        #: The jobs to which the last pass promised a place.
        self.promised: dict[str, Promise] = {}
        self.queue = Queue(by_program=settings.placement in PROFILERS)
        #: The jobs that hold devices.
        self.active: dict[str, Job] = {}
        #: The active jobs that have several tasks.
        self.gangs: dict[str, Job] = {}
        self.preemptible = Running()
        self.stopping: dict[str, Job] = {}
        self.suspended: dict[str, Job] = {}
        #: The jobs that are flagged as idle.
        self.idle = {j.id: j for j in oldest_first if j.attempt and j.attempt.idle_since}
        self.meter = Meter()
        self.rankings = RankingSchedule()
        #: The budget of the latest pass.
        self.budget = UNLIMITED
        #: Jobs whose records lack only their new priority, which can wait to share a commit.
        self.reranked: dict[str, Job] = {}
        self.elastic = {job.id: job for job in oldest_first if job.spec.is_elastic}
        self.persistent = {job.id: job for job in oldest_first if job.spec.persistent}
        self.ports: set[int] = set()
        #: The jobs that depend on each unfinished job.
        self.dependants: dict[str, list[str]] = {}
        #: Of the nodes that are up, the overloaded ones, and those that hold stale tasks.
        self.contended: set[str] = set()
        self.with_stale: set[str] = set()
        #: The drained nodes that still have tasks.
        self.draining: set[str] = set()
        #: The nodes that have bookings.
        self.booked: set[str] = set()
        self._capacity: Capacity | None = None
        self._gpu_types: GpuTypes | None = None
        #: When `_capacity` was built, when it is due again, and when one of its nodes falls silent.
        self._built_at = self._rebuild_at = self._silent_at = 0.0
        self._has_new_nodes = False
        #: How far the scheduler is behind in reading what it is sent. No node is blamed for that.
        self.lag_seconds = 0.0
        #: A heap of (time, id) for the jobs that wait to be retried.
        self.delayed: list[tuple[float, str]] = []
        self.paused_until = 0.0
        self.changes = Changes()
        for node_info in self.node_infos.values():
            for key, allocation in node_info.node.stale.items():
                node_info.book(key, allocation)
        for job in oldest_first:
            if array := self.array_of(job):
                array.unfinished[job.id] = job
                if job.attempt:
                    array.enter(job)
        for job in oldest_first:
            self.lengths.add(job)
            self.rankings.ask(job.id, 0.0)  # after those that arrive meanwhile
            if job.state is State.STOPPING:
                self.stopping[job.id] = job
            if job.state is State.SUSPENDED:
                self.suspended[job.id] = job
            if job.state.is_waiting:
                self.enqueue(job)
            if job.holds_devices:
                self.activate(job)
            if job.attempt:
                self.ports.update(ports.of(job.attempt.port, job.spec))
                for task in job.attempt.tasks:
                    if task.outcome is None:
                        self.node_infos[task.allocation.node].book(task.key, task.allocation)
        for node_info in self.node_infos.values():
            self._classify(node_info)
        self.count_capacity(Capacity(self.node_infos.values(), self.gpu_types))

    @property
    def gpu_types(self) -> GpuTypes:
        """Of all known nodes, so that weights stay the same while one is down."""
        if self._gpu_types is None:
            specs = (node_info.node.spec for node_info in self.node_infos.values())
            self._gpu_types = survey(specs, self.settings.gpu_weights)
        return self._gpu_types

    def count_capacity(self, capacity: Capacity) -> None:
        """Tell the accounts what shares are shares of."""
        self.accounts.capacity = capacity.total
        self.accounts.mean_gpu_weight = capacity.mean_gpu_weight

    def array_of(self, job: Job) -> LiveArray | None:
        return self.arrays.get(ids.array_of(job.id)) if job.spec.element else None

    def activate(self, job: Job) -> None:
        """Record that the job's latest attempt holds devices."""
        self.active[job.id] = job
        if job.spec.task_count > 1:
            self.gangs[job.id] = job
        self.preemptible.file(job)
        self.accounts.add(job, 1)

    def deactivate(self, job: Job, at: float) -> None:
        del self.active[job.id]
        self.gangs.pop(job.id, None)
        self.preemptible.discard(job)
        self.charge(job, at)

    def charge(self, job: Job, at: float) -> None:
        """Charge the owner for what the latest attempt has held up to `at`, and stop charging."""
        attempt = job.attempts[-1]
        self.accounts.advance(at)
        self.accounts.add(job, -1)
        since = attempt.rebooked_at or attempt.placed_at
        self.changes.charges.append((job.user, allocated(job), since, max(since, at)))

    def enqueue(self, job: Job) -> None:
        if job.awaits:
            for earlier in job.awaits:
                self.dependants.setdefault(earlier, []).append(job.id)
        elif job.not_before is not None:
            heapq.heappush(self.delayed, (job.not_before, job.id))
        elif not job.held and ((array := self.array_of(job)) is None or array.enter(job)):
            self.queue.add(job)

    def withdraw(self, job: Job) -> None:
        """Take the job out of the queue, and give its place to the next job of its array."""
        if job.id in self.queue:
            self.queue.remove(job)
        self.rerank(self.long_waits.discard(job))
        if (array := self.array_of(job)) and (successor := array.leave(job)):
            self.enqueue(successor)
            self.touch_job(successor)
            self.rankings.ask(successor.id)

    def rerank(self, job_ids: Iterable[str]) -> None:
        """Have these jobs ranked again, and those whose predicted lengths have moved."""
        for job_id in (*job_ids, *self.lengths.moved):
            self.rankings.ask(job_id)
        self.lengths.moved.clear()

    def live_task(self, key: str, node: str) -> tuple[Job, Task] | None:
        """The task that `node` is running under `key`. Keys of earlier attempts find none."""
        node_info = self.node_infos.get(node)
        if node_info is None or key not in node_info.allocations or key in node_info.node.stale:
            return None
        job_id, _, index = ids.split_task_key(key)
        return self.jobs[job_id], self.jobs[job_id].attempts[-1].tasks[index]

    def counter(self, user: str) -> JobCounter:
        """The user's job counter, marked as changed so that the next commit stores it."""
        self.changes.counters[user] = self.counters.setdefault(user, JobCounter())
        return self.counters[user]

    def take_changes(self, most_waits: int | None = None) -> Changes:
        changes, self.changes = self.changes, Changes()
        for job_id in changes.jobs if self.reranked else ():
            self.reranked.pop(job_id, None)
        for job_class in list(changes.waits)[most_waits:] if most_waits else ():
            self.changes.waits[job_class] = changes.waits.pop(job_class)
        return changes

    def touch_reranked(self, most: int) -> None:
        self.changes.jobs.update(islice(self.reranked.items(), most))

    def touch_job(self, job: Job) -> None:
        self.changes.jobs[job.id] = job

    def touch_node(self, node_info: NodeInfo) -> None:
        node_info.node.booked = node_info.totals()
        self.changes.nodes[node_info.name] = node_info.node
        self._classify(node_info)
        if self._capacity is None:
            return
        takes_jobs = self.takes_jobs(node_info.node, self._built_at)
        if node_info.name not in self._capacity:
            if takes_jobs:
                self._rebuild_at = min(self._rebuild_at, self._built_at + self._settling_seconds)
        elif takes_jobs:
            self._capacity.refresh(node_info.name)
        else:
            self._capacity = None

    @property
    def _settling_seconds(self) -> float:
        """How long a change of the nodes may wait for others, since a rebuild visits them all."""
        return float(len(self.node_infos) > _MANY_NODES)

    def note_joined(self, name: str) -> None:
        """A node has told of its hardware and access rules, which may be new."""
        if self._capacity is not None and name not in self._capacity and self._settling_seconds:
            self._has_new_nodes = True
        else:
            self.forget_capacity()

    def forget_capacity(self) -> None:
        """Drop the cached capacity after a change to a node's hardware or access rules."""
        self._capacity = self._gpu_types = None

    def drop_node(self, name: str) -> None:
        del self.node_infos[name]
        self.changes.nodes[name] = self._capacity = self._gpu_types = None
        for names in (self.contended, self.with_stale, self.draining, self.booked):
            names.discard(name)

    def _classify(self, node_info: NodeInfo) -> None:
        node = node_info.node
        is_up = node.state is NodeState.UP
        for names, belongs in (
            (self.contended, is_up and node.reading.contended),
            (self.with_stale, is_up and node.stale),
            (self.booked, node.bookings),
            (self.draining, is_up and node.drained and node_info.allocations),
        ):
            (names.add if belongs else names.discard)(node_info.name)

    def capacity(self, now: float) -> Capacity:
        """The nodes that take jobs. Book only in a copy."""
        heard_until = now - self.lag_seconds
        if self._capacity is None or now >= self._rebuild_at or heard_until >= self._silent_at:
            if self._has_new_nodes:
                self._gpu_types, self._has_new_nodes = None, False
            soon, node_infos = now + self._settling_seconds, self.node_infos.values()
            taking = [
                one
                for one in node_infos
                if self.takes_jobs(one.node, now) and self.is_up(one.node, soon)
            ]
            self._capacity, self._built_at = Capacity(taking, self.gpu_types), now
            rests = (one.node.rests_until for one in node_infos if one.node.rests_until > now)
            self._rebuild_at = min(rests, default=math.inf)
            last_seen = min((one.node.seen_at for one in taking), default=math.inf)
            self._silent_at = last_seen + self.settings.node_timeout_seconds
        return self._capacity

    def is_up(self, node: Node, now: float) -> bool:
        fresh = now - self.lag_seconds - node.seen_at <= self.settings.node_timeout_seconds
        return fresh and node.state is NodeState.UP

    def takes_jobs(self, node: Node, now: float) -> bool:
        return self.is_up(node, now) and not (node.drained or node.trouble(now))

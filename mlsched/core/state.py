"""Everything that the scheduler knows, and what has changed since it last committed."""

import heapq
from dataclasses import dataclass, field

from mlsched.core.ledger import Ledger
from mlsched.core.queue import Queue
from mlsched.core.tally import Tally
from mlsched.model import ids
from mlsched.model.job import Assignment, Job, State, Task
from mlsched.model.members import Roster
from mlsched.model.node import Node, NodeState
from mlsched.model.plan import Wait
from mlsched.model.settings import Settings


@dataclass
class Changes:
    """Records to write, by name. None deletes one."""

    jobs: dict[str, Job] = field(default_factory=dict)
    nodes: dict[str, Node | None] = field(default_factory=dict)
    #: By (node, task key).
    assignments: dict[tuple[str, str], Assignment | None] = field(default_factory=dict)
    waits: dict[str, Wait | None] = field(default_factory=dict)
    families: dict[str, list[float] | None] = field(default_factory=dict)
    tallies: dict[str, Tally] = field(default_factory=dict)


@dataclass
class Records:
    """What outlives a scheduler. Everything else is rebuilt from it."""

    #: Unfinished jobs only.
    jobs: list[Job] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    waits: dict[str, Wait] = field(default_factory=dict)
    #: The run times of each family's latest successful jobs.
    families: dict[str, list[float]] = field(default_factory=dict)
    tallies: dict[str, Tally] = field(default_factory=dict)
    roster: Roster = field(default_factory=Roster)


class ClusterState:
    def __init__(self, settings: Settings, records: Records) -> None:
        self.settings = settings
        oldest_first = sorted(records.jobs, key=lambda job: (job.submitted_at, job.number))
        self.jobs = {job.id: job for job in oldest_first}
        self.roster = records.roster
        self.ledgers = {node.spec.name: Ledger(node, self.roster) for node in records.nodes}
        self.waits = records.waits
        self.families = records.families
        self.tallies = records.tallies
        self.queue = Queue()
        #: The jobs that hold resources.
        self.active: dict[str, Job] = {}
        #: A heap of (time, id) for the jobs that wait to be retried.
        self.delayed: list[tuple[float, str]] = []
        self.paused_until = 0.0
        self.changes = Changes()
        for ledger in self.ledgers.values():
            for key, allocation in ledger.node.stale.items():
                ledger.book(key, allocation)
        for job in oldest_first:
            if job.state is State.QUEUED:
                self.enqueue(job)
            elif job.attempt:
                self.active[job.id] = job
                for task in job.attempt.tasks:
                    if task.outcome is None:
                        self.ledgers[task.allocation.node].book(task.key, task.allocation)

    def enqueue(self, job: Job) -> None:
        if job.not_before is None:
            self.queue.add(job)
        else:
            heapq.heappush(self.delayed, (job.not_before, job.id))

    def live_task(self, key: str, node: str) -> tuple[Job, Task] | None:
        """The task that `node` is running under `key`. Keys of earlier attempts find none."""
        ledger = self.ledgers.get(node)
        if ledger is None or key not in ledger.holdings or key in ledger.node.stale:
            return None
        job_id, _, index = ids.split_task_key(key)
        return self.jobs[job_id], self.jobs[job_id].attempts[-1].tasks[index]

    def tally(self, user: str) -> Tally:
        """For changing."""
        self.changes.tallies[user] = self.tallies.setdefault(user, Tally())
        return self.tallies[user]

    def take_changes(self) -> Changes:
        changes, self.changes = self.changes, Changes()
        return changes

    def touch_job(self, job: Job) -> None:
        self.changes.jobs[job.id] = job

    def touch_node(self, ledger: Ledger) -> None:
        ledger.node.booked = ledger.totals()
        self.changes.nodes[ledger.name] = ledger.node

    def takes_jobs(self, node: Node, now: float) -> bool:
        fresh = now - node.seen_at <= self.settings.node_timeout_seconds
        return fresh and node.state is NodeState.UP and not (node.drained or node.trouble(now))

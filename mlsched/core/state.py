"""Everything that the scheduler knows, and what has changed since it last committed."""

from dataclasses import dataclass, field

from mlsched.core.ledger import Ledger
from mlsched.core.queue import Queue
from mlsched.model.job import Assignment, Job, State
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
    families: dict[str, list[float]] = field(default_factory=dict)
    last_numbers: dict[str, int] = field(default_factory=dict)


@dataclass
class Records:
    """What outlives a scheduler. Everything else is rebuilt from it."""

    #: Unfinished jobs only.
    jobs: list[Job] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    waits: dict[str, Wait] = field(default_factory=dict)
    #: The run times of each family's latest successful jobs.
    families: dict[str, list[float]] = field(default_factory=dict)
    #: Each user's highest job number.
    last_numbers: dict[str, int] = field(default_factory=dict)


class ClusterState:
    def __init__(self, settings: Settings, records: Records) -> None:
        self.settings = settings
        oldest_first = sorted(records.jobs, key=lambda job: (job.submitted_at, job.number))
        self.jobs = {job.id: job for job in oldest_first}
        self.ledgers = {node.spec.name: Ledger(node) for node in records.nodes}
        self.waits = records.waits
        self.families = records.families
        self.last_numbers = records.last_numbers
        self.queue = Queue()
        #: The jobs that hold resources.
        self.active: dict[str, Job] = {}
        self.paused_until = 0.0
        self.changes = Changes()
        for job in oldest_first:
            if job.state is State.QUEUED:
                self.queue.add(job)
            elif job.attempt:
                self.active[job.id] = job
                for task in job.attempt.tasks:
                    if task.outcome is None:
                        self.ledgers[task.allocation.node].book(task.key, task.allocation)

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
        return fresh and node.state is NodeState.UP

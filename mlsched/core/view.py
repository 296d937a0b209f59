"""What a policy sees, and what it must provide."""

from collections.abc import Iterator
from functools import cached_property
from typing import Protocol

from mlsched.core import eviction
from mlsched.core.ledger import Ledger
from mlsched.core.state import ClusterState
from mlsched.model import ids
from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.predict.remaining import remaining_seconds


class View:
    """The cluster at one moment: specs, reports so far, and the history of finished jobs.

    Nothing reached through a view may be changed. To try bookings, copy a ledger.
    """

    def __init__(self, state: ClusterState, now: float) -> None:
        self._state = state
        self.settings = state.settings
        self.now = now

    @cached_property
    def ledgers(self) -> dict[str, Ledger]:
        """The nodes that take jobs."""
        state = self._state
        return {n: one for n, one in state.ledgers.items() if state.takes_jobs(one.node, self.now)}

    @property
    def absent_nodes(self) -> int:
        return len(self._state.ledgers) - len(self.ledgers)

    def queued(self, closed_lanes: set[str]) -> Iterator[tuple[str, Job]]:
        return self._state.queue.in_order(closed_lanes)

    def holders(self, ledger: Ledger) -> dict[str, Job | None]:
        """The job behind each holding; None for a stale task, which is being killed."""
        jobs, stale = self._state.jobs, ledger.node.stale
        return {
            key: None if key in stale else jobs[ids.split_task_key(key)[0]]
            for key in ledger.holdings
        }

    def remaining_seconds(self, job: Job) -> float | None:
        return remaining_seconds(job, self._state.families.get(job.family, ()), self.now)

    def may_preempt(self, job: Job) -> bool:
        return eviction.may_preempt(job, self.settings, self.now)


class Policy(Protocol):
    def priority(self, job: Job, view: View) -> Priority:
        """The job's rank; higher goes first."""

    def plan(self, view: View) -> Plan:
        """What to start and to preempt now."""

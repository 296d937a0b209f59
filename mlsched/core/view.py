"""What a policy sees, and what it must provide."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol

from mlsched.core import eviction
from mlsched.core.ledger import Ledger
from mlsched.core.room import Room
from mlsched.core.state import ClusterState
from mlsched.model.family import Family
from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan, Promise
from mlsched.model.spec import Shape
from mlsched.predict.remaining import remaining_seconds

_NO_HISTORY = Family()


class View:
    """The cluster at one moment: specs, reports so far, and the history of finished jobs.

    Nothing reached through a view may be changed, except a room and `findings`.
    """

    def __init__(
        self,
        state: ClusterState,
        now: float,
        explains: bool = True,
        focus: Iterable[str] | None = None,
    ) -> None:
        self._state = state
        self.settings = state.settings
        self.accounts = state.accounts
        self.now = now
        #: Whether anyone will read why each job waits.
        self.explains = explains
        #: In a large cluster a round starts what it can, and leaves all else that it might do for
        #: a lane to a later round, unless the lane is among these: saying why it waits, preempting
        #: for it, and looking behind its first job for one to backfill.
        self.focus = focus
        self.findings = state.findings

    def room(self) -> Room:
        """The nodes that take jobs, to try bookings in."""
        room = self._state.room(self.now).copy()
        if quotas := self._state.roster.quotas:
            room.allowances = self.accounts.allowances(quotas.items())
        return room

    @property
    def queue_length(self) -> int:
        return len(self._state.queue)

    @property
    def absent_nodes(self) -> int:
        return len(self._state.ledgers) - len(self._state.room(self.now))

    def troubled(self) -> list[Ledger]:
        """The nodes that jobs should leave: overloaded or drained ones."""
        state = self._state
        return [state.ledgers[name] for name in sorted(state.contended | state.draining)]

    def after_saving(self, job: Job, shape: Shape) -> Job:
        """A stand-in for its next attempt, whose ranks must reach what they save as they stop."""
        later = job.shaped(shape)
        if job.attempt:
            ledgers = (self._state.ledgers.get(t.allocation.node) for t in job.attempt.tasks)
            storages = {rank: one.node.spec.storage for rank, one in enumerate(ledgers) if one}
            later.storage, later.task_storage = storages.pop(0, None), job.task_storage | storages
        return later

    def elastic(self) -> Collection[Job]:
        return self._state.elastic.values()

    def unfinished(self) -> dict[str, Job]:
        """By id, oldest first."""
        return self._state.jobs

    def queued(self, closed_lanes: set[str]) -> Iterator[tuple[str, Job]]:
        return self._state.queue.in_order(closed_lanes)

    def queued_in(self, lane: str) -> Iterator[tuple[str, Job]]:
        return self._state.queue.in_lane(lane)

    def waiting_users(self) -> Collection[str]:
        return self._state.queue.users

    def queued_of(self, user: str, closed_lanes: set[str]) -> Iterator[tuple[str, Job]]:
        return self._state.queue.in_order(closed_lanes, self._state.queue.users[user])

    def users_with_waiting_services(self) -> set[str]:
        return {job.user for job in self._state.services.values() if job.lane}

    def promised(self) -> list[tuple[Job, Promise]]:
        state = self._state
        return [
            (state.jobs[i], promise) for i, promise in state.promised.items() if i in state.queue
        ]

    def reserved_for(self, seconds: float = 0.0) -> Job | None:
        """The largest queued job for which earlier rounds have kept nodes, if for so long."""
        state, job_id = self._state, self._state.reserved_for or ""
        is_kept = job_id in state.queue and self.now - state.reserved_since >= seconds
        return state.jobs[job_id] if is_kept else None

    def first_of_each_lane(self, user: str | None = None) -> list[Job]:
        queue = self._state.queue
        return [queue.head(lane) for lane in (sorted(queue.users[user]) if user else queue.lanes)]

    def first_of(self, lane: str) -> Job:
        return self._state.queue.head(lane)

    def lanes_by_demand(self) -> Mapping[str, set[str]]:
        return self._state.queue.demands

    def is_full(self, room: Room) -> bool:
        """Whether it is plain at a glance that no queued job fits."""
        return not room.free_cores or not (room.idle_gpus or self._state.queue.frugal)

    def weakest(self, user: str | None = None) -> Iterator[Job]:
        """The preemptible jobs that hold resources, from the lowest priority up."""
        return self._state.preemptible.weakest_first(user)

    def stopping(self) -> list[Job]:
        return list(self._state.stopping.values())

    def stale_tasks(self) -> list[tuple[str, str]]:
        """The key and node of each task that was given up, and is being killed."""
        ledgers = self._state.ledgers
        return [(key, n) for n in sorted(self._state.with_stale) for key in ledgers[n].node.stale]

    def holders(self, ledger: Ledger) -> dict[str, Job | None]:
        """The job behind each holding; None for a stale task."""
        jobs, stale = self._state.jobs, ledger.node.stale
        return {
            key: None if key in stale else jobs[key.rsplit(".", 2)[0]] for key in ledger.holdings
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

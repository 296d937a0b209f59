"""The node's decisions, as a pure state machine: events in, instructions out.

It compares what the store assigns to the node with what the node runs. `agent.py` gathers the
events and carries out the instructions.
"""

from collections.abc import Collection, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from mlsched.model.assignment import Assignment


class OnDisk(Enum):
    """What the node's disk shows of a task."""

    NOTHING = auto()
    #: The task's supervisor is alive.
    SUPERVISED = auto()
    #: The task was started, and its supervisor has ended.
    UNSUPERVISED = auto()


class Assigned(NamedTuple):
    """The node has read its assignments."""

    wanted: Mapping[str, Assignment]
    #: The disk's state for each wanted task that has no watcher, if its folder could be read.
    on_disk: Mapping[str, OnDisk]
    #: Whether the scheduler had read all of this node's events, so that `wanted` reflects them.
    up_to_date: bool = True
    #: The keys of the tasks that the node asked about. None means all.
    asked: Collection[str] | None = None
    #: Whether a failover of Redis would keep these assignments.
    is_replicated: bool = True


class Leftovers(NamedTuple):
    """The tasks on disk whose ends the scheduler has not confirmed."""

    on_disk: Mapping[str, OnDisk]


class DiskFailed(NamedTuple):
    assignment: Assignment
    error: str


class Watching(NamedTuple):
    """A `Launch`, `Adopt` or `Decline` has been carried out."""

    key: str


class Answered(NamedTuple):
    """A `Prepare` has been carried out."""

    key: str


class Prepare(NamedTuple):
    """Tell the scheduler whether a task that waits at its gang's barrier could start."""

    assignment: Assignment


class Launch(NamedTuple):
    assignment: Assignment
    #: Whether the task was assigned after this process began, so none of its output was sent.
    is_fresh: bool


class Adopt(NamedTuple):
    assignment: Assignment


class Decline(NamedTuple):
    assignment: Assignment
    error: str


class Update(NamedTuple):
    assignment: Assignment
    #: Whether to resend events that the assignment does not reflect, since they must be lost.
    resend: bool


class Forget(NamedTuple):
    key: str


class Kill(NamedTuple):
    """Stop a task that still runs, although the scheduler has given it up."""

    key: str


class CleanUp(NamedTuple):
    """Remove what is left of a task that was given up, and whose supervisor has ended."""

    key: str


Event = Assigned | Leftovers | DiskFailed | Watching | Answered
Instruction = Prepare | Launch | Adopt | Decline | Update | Forget | Kill | CleanUp


class Reconciler:
    def __init__(self) -> None:
        #: The node's assignments, as last read from the store.
        self.wanted: dict[str, Assignment] = {}
        self.watched: set[str] = set()
        #: An earlier process of this node may have declined a task. Until the scheduler has read
        #: that, the assignment still stands, and starting the task would run its job twice.
        self.has_caught_up = False
        #: The tasks that were assigned before this process began. None until the first reading.
        self.inherited: set[str] | None = None
        self._answered: set[str] = set()

    def handle(self, event: Event) -> list[Instruction]:
        match event:
            case Assigned():
                return list(self._assigned(event))
            case Leftovers(on_disk):
                return [
                    Kill(key) if found is OnDisk.SUPERVISED else CleanUp(key)
                    for key, found in on_disk.items()
                    if key not in self.wanted
                ]
            # Without its folder, the node cannot tell whether it once started the task.
            case DiskFailed(task, error) if not task.started and self._is_fresh(task.key):
                return [Decline(task, error)]
            case Watching(key):
                self.watched.add(key)
            case Answered(key):
                self._answered.add(key)
        return []

    def _is_fresh(self, key: str) -> bool:
        return key not in (self.inherited or ())

    def _assigned(self, event: Assigned) -> Iterator[Instruction]:
        self.has_caught_up |= event.up_to_date
        if self.inherited is None:
            self.inherited = set(event.wanted)
        self.wanted.update(event.wanted)
        for key, task in event.wanted.items():
            if key in self.watched:
                yield Update(task, resend=event.up_to_date)
            elif task.at_barrier:
                yield from self._at_barrier(task, event.up_to_date)
            elif key in event.on_disk:
                yield from self._unwatched(task, event.on_disk[key], event.is_replicated)
        asked = {*self.wanted, *self.watched} if event.asked is None else set(event.asked)
        for key in asked - event.wanted.keys():
            self.wanted.pop(key, None)
            self._answered.discard(key)
            if key in self.watched:
                self.watched.remove(key)
                yield Forget(key)

    def _at_barrier(self, task: Assignment, up_to_date: bool) -> Iterator[Instruction]:
        """Answer once, and again if the scheduler is up to date but lacks the answer."""
        is_on_its_way = not self.has_caught_up or (task.key in self._answered and not up_to_date)
        if task.stop or not (task.ready or is_on_its_way):
            yield Prepare(task)

    def _unwatched(
        self, task: Assignment, found: OnDisk, is_replicated: bool
    ) -> Iterator[Instruction]:
        if task.started or found is not OnDisk.NOTHING:
            yield Adopt(task)
        # If a failover lost the assignment, the job would be started a second time.
        elif self.has_caught_up and is_replicated:
            yield Launch(task, self._is_fresh(task.key))

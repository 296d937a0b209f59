"""What a node's drivers and plugins implement. `registry.py` lists them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from mlsched.model import ids
from mlsched.model.assignment import Assignment
from mlsched.model.events import NodeEvent
from mlsched.model.node import Finding, GpuSlot, NodeSpec, Reading
from mlsched.model.settings import Settings
from mlsched.model.spec import JobSpec


class TaskContext(NamedTuple):
    """A task that is about to start on this node."""

    assignment: Assignment
    gpus: Sequence[GpuSlot]
    workdir: str
    #: Redis's host as this node reaches it. None for a Unix socket.
    redis_host: str | None
    #: The GPUs of all its attempt's tasks on this node. NCCL needs to reach each other's.
    attempt_gpus: Sequence[GpuSlot] = ()

    @property
    def spec(self) -> JobSpec:
        return self.assignment.spec

    @property
    def rank(self) -> int:
        return ids.split_task_key(self.assignment.key)[2]


class Driver:
    """Turns a task into a command and its environment. The base class runs a plain command.

    A ValueError fails the job, with its message.
    """

    #: Whether its tasks survive being frozen for hours.
    may_suspend = True

    def command(self, task: TaskContext) -> list[str]:
        spec = task.spec
        return spec.fill((spec.graph and spec.graph[task.rank].command) or spec.command)

    def inherited(self, task: TaskContext, variables: dict[str, str]) -> dict[str, str]:
        """Which of the submitter's variables the task gets."""
        return variables

    def defaults(self, task: TaskContext) -> dict[str, str]:
        """Variables that `--env` may override."""
        return {}

    def variables(self, task: TaskContext) -> dict[str, str]:
        """Variables that override `--env`."""
        return {}

    def threads(self, task: TaskContext) -> int:
        """The default of OMP_NUM_THREADS and similar variables."""
        return len(task.assignment.cpus)

    def files(self, task: TaskContext, variables: dict[str, str]) -> dict[str, str]:
        """Files that the task finds in its control folder. It may move variables into them."""
        return {}

    def hosts(self, task: TaskContext) -> dict[str, str]:
        """Addresses by name, which the task should be able to look up."""
        return {}

    def control_files(self, assignment: Assignment) -> dict[str, str]:
        """Files in the running task's control folder, by name. They are rewritten on a change."""
        return {"batch": str(assignment.spec.batch)} if assignment.spec.batch else {}


class RunningTask(Protocol):
    def pids(self) -> list[int]: ...

    def latest_reports(self) -> bytes:
        """The tail of the task's stored reports, for `metrics.parse_lines`."""


class NodePlugin(ABC):
    """Manages a resource of the node beside cores, GPUs and memory."""

    @classmethod
    @abstractmethod
    def create(
        cls, node: NodeSpec, settings: Settings, folder: Path, home_id: str, owns_machine: bool
    ) -> Self:
        """`folder` is for the plugin's files. `owns_machine` is false if nodes share cores."""

    @staticmethod
    @abstractmethod
    def findings() -> Iterator[Finding]:
        """The plugin's checks for `mlsched doctor`."""

    @abstractmethod
    def describe(self, node: NodeSpec) -> NodeSpec:
        """Add the plugin's resources to the node's spec. Called again after each `apply`."""

    @abstractmethod
    def apply(self, assignments: Mapping[str, Assignment], is_idle: bool) -> None:
        """Act on all the node's assignments. Called before any new task starts."""

    @abstractmethod
    def events(self, running: Mapping[str, RunningTask]) -> list[NodeEvent]:
        """The events to send with the node's next reading."""

    @abstractmethod
    def annotate(self, reading: Reading) -> Reading: ...

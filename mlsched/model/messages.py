"""What the scheduler and a task's supervisor tell each other while the task runs."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

MOST_DETAILS = 8


class Evidence(StrEnum):
    """Why a task can be expected to leave a model if it is stopped."""

    #: It calls `should_stop`, or its trainer does from inside.
    ASKS = "asks"
    CHECKPOINT = "checkpoint"
    HANDLES_SIGTERM = "handles_sigterm"


class Announcement(Struct, frozen=True, omit_defaults=True):
    """What a persistent job's own program tells the scheduler. The latest one holds."""

    #: The port on which it listens. Announcing a port marks the job as ready.
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    #: How many cores it wants.
    cores: Annotated[int, Meta(ge=0)] = 0
    #: JSON values for the job's controller. They are merged into the job's `details`.
    details: Annotated[dict[str, str], Meta(max_length=MOST_DETAILS)] = {}


class Notes(Struct, frozen=True, omit_defaults=True):
    """What a supervisor has learned of its task. The node repeats it until it is recorded."""

    evidence: tuple[Evidence, ...] = ()
    #: The number of the latest early stop after which the task has gone on with other work.
    passed: int = 0
    announcement: Announcement | None = None
    #: The latest order to suspend (odd) or resume (even) that was answered. With a problem, a
    #: suspension was refused, or the next order to resume is still being tried.
    suspension: int = 0
    suspension_problem: str = ""
    #: The only numbers of workers at which its training stays the same, if its trainer says so.
    worker_counts: tuple[int, ...] = ()

    @property
    def is_suspended(self) -> bool:
        return self.suspension % 2 == 1 and not self.suspension_problem


class EarlyStop(Struct, frozen=True):
    """Tells a supervisor to end one training run, and to let whatever follows it carry on."""

    #: Counted from 1 in each attempt.
    number: int
    #: The training run to end; None for a task that is not the job's reporter.
    segment: int | None
    #: Whether to signal a task that does not call `should_stop`.
    signals: bool
    #: Whether training may be ended without its cooperation, as nothing would be lost.
    may_force: bool


class Signal(Struct, frozen=True, array_like=True):
    number: Annotated[int, Meta(ge=1, le=64)]
    #: In a batch script's job: the tasks of its steps, the script's own process, or all processes.
    target: Literal["steps", "script", "all"] = "steps"

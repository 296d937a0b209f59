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

    #: Where it answers. Giving it says that the job is ready.
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    #: How many cores it wants.
    cores: Annotated[int, Meta(ge=0)] = 0
    #: For its controller, as JSON. They are merged into the job's `details`.
    details: Annotated[dict[str, str], Meta(max_length=MOST_DETAILS)] = {}


class Notes(Struct, frozen=True, omit_defaults=True):
    """What a supervisor has learned of its task. The node repeats it until it is recorded."""

    evidence: tuple[Evidence, ...] = ()
    #: The number of the latest early stop after which the task has gone on with other work.
    passed: int = 0
    announcement: Announcement | None = None


class EarlyStop(Struct, frozen=True):
    """For a supervisor. It ends one run of training, and whatever follows that is left to run."""

    #: Counted from 1 in each attempt.
    number: int
    #: The run that is meant; None for a task whose reports are not the job's.
    segment: int | None
    #: Whether a task that does not ask is to be signalled.
    signals: bool
    #: Whether training may be ended although it has not agreed to, as nothing would be lost.
    may_force: bool


#: Encoded, so many bytes fit a pipe's atomic write.
MAX_KEYS = 600
#: Keys are bytes read as Latin-1, and a size is `ROWS COLUMNS`. Either is also a sign of life.
Input = tuple[Literal["keys", "size"], str]

"""What the scheduler and a task's supervisor tell each other about an early stop."""

from enum import StrEnum

from msgspec import Struct


class Evidence(StrEnum):
    """Why a task can be expected to leave a model if it is stopped."""

    #: It calls `should_stop`, or its trainer does from inside.
    ASKS = "asks"
    CHECKPOINT = "checkpoint"
    HANDLES_SIGTERM = "handles_sigterm"


class Notes(Struct, frozen=True, omit_defaults=True):
    """From a supervisor."""

    evidence: tuple[Evidence, ...] = ()
    #: The number of the latest early stop after which the task has gone on with other work.
    passed: int = 0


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

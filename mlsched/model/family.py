"""What the finished jobs of a family say about the next."""

from msgspec import Struct


class Run(Struct, frozen=True, array_like=True):
    seconds: float
    workers: int = 1


class Jump(Struct, frozen=True):
    """Where a run's metric last leapt from a plateau, as after a drop of the learning rate."""

    metric: str
    step: float
    #: The run's `--steps`, by which the place is scaled to a longer or shorter one.
    steps: int | None


class Family(Struct, frozen=True, omit_defaults=True):
    #: The latest successful runs.
    runs: tuple[Run, ...] = ()
    #: Of the latest runs that went to their end with a curve; None for one without a jump.
    jumps: tuple[Jump | None, ...] = ()

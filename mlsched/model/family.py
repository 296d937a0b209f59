"""The history of a family: one user's jobs that run the same program."""

from typing import NamedTuple

from msgspec import Struct, field

from mlsched.model.cache import CacheProfile
from mlsched.model.progress import Trace


class PastRun(Struct, frozen=True, array_like=True):
    seconds: float
    workers: int = 1
    worker_seconds: float = 0.0
    #: For each worker; -1 if that was not recorded.
    gpus: int = -1
    submitted_at: int = 0


class Speed(NamedTuple):
    """How long an iteration took at one size."""

    workers: int
    servers: int
    nodes: int
    batch: int | None
    seconds: float
    #: The type of GPU, and the GPUs of each worker. Format 1 recorded neither.
    gpu_type: str = ""
    gpus: int = 0


class Jump(Struct, frozen=True):
    """Where a run's metric last leapt from a plateau, as after a drop of the learning rate."""

    metric: str
    step: float
    #: The run's `--steps`, by which the place is scaled to a longer or shorter one.
    steps: int | None


class Family(Struct, frozen=True, omit_defaults=True):
    #: The latest successful runs.
    runs: tuple[PastRun, ...] = ()
    #: What format 1 kept of the curves: the jump of each recent complete run, or None.
    jumps: tuple[Jump | None, ...] = ()
    #: The curves of its recent runs, oldest first.
    traces: tuple[Trace, ...] = ()
    speeds: tuple[Speed, ...] = ()
    #: The time from a job's start to its first report.
    restart_seconds: float | None = None
    #: As in `Progress`, for an elastic job that has yet to report.
    work_per_step: float | None = None
    #: Whether its jobs have to begin at their smallest size, which sets a trainer's batch.
    starts_small: bool = False
    #: The memory of the card on which one of its jobs last ran out.
    outgrown_mib: int = 0
    profiles: tuple[CacheProfile, ...] = field(default=(), name="sweeps")

"""What a policy decides, and why the jobs that it leaves in the queue must wait."""

from enum import StrEnum

from msgspec import Struct

from mlsched.model.job import Allocation
from mlsched.model.spec import Shape


class Obstacle(StrEnum):
    """What keeps a task off one node."""

    NODE_DOWN = "node_down"
    LABEL = "label"
    OWNER = "owner"
    TOO_SMALL = "too_small"
    CHECKPOINT_ELSEWHERE = "checkpoint_elsewhere"
    GPUS = "gpus"
    GPU_MEMORY = "gpu_memory"
    FOREIGN_GPU = "foreign_gpu"
    CPUS = "cpus"
    MEMORY = "memory"
    #: It has the devices, and not the cache, bandwidth or solitude that the placement wants.
    CACHE = "cache"
    RESERVED = "reserved"
    OVERLOADED = "overloaded"
    #: It has room for some of the job's tasks, and the cluster not for all.
    PARTIAL = "partial"


class Wait(Struct, frozen=True, omit_defaults=True):
    """Why the first job of a lane did not start. Those behind it need the same things."""

    job: str
    #: How many nodes each obstacle ruled out.
    obstacles: dict[Obstacle, int] = {}
    #: The node that is being kept or cleared for this job.
    node: str | None = None
    expected_start: float | None = None
    #: Jobs that are stopping, and whose place it will take.
    replaces: tuple[str, ...] = ()
    #: The job whose reservation is in the way.
    reserved_for: str | None = None
    #: Whether it would fit, and the policy has given the hardware to larger sizes of others.
    paused: bool = False

    @property
    def lacks_only_gpus(self) -> bool:
        short = self.obstacles.keys() & {Obstacle.CPUS, Obstacle.MEMORY, Obstacle.RESERVED}
        return bool(self.obstacles) and not short


class Start(Struct, frozen=True):
    job: str
    #: One for each task.
    allocations: tuple[Allocation, ...]
    backfilled: bool = False
    #: For an elastic job.
    shape: Shape | None = None


class Plan(Struct):
    starts: list[Start] = []
    preemptions: list[str] = []
    #: Jobs to stop so that they can start again at another size.
    resizes: list[str] = []
    #: New batch sizes of running jobs, which take no restart.
    batches: dict[str, int] = {}
    #: Starts that are to follow once others have stopped. The core does nothing with them.
    claims: list[Start] = []
    #: By lane.
    waits: dict[str, Wait] = {}
    #: The trained model that decided it, if one did.
    model: str | None = None

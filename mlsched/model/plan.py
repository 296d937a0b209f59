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


#: What the end of another job would not mend.
_FIXED = {
    *(Obstacle.NODE_DOWN, Obstacle.LABEL, Obstacle.OWNER, Obstacle.TOO_SMALL),
    *(Obstacle.CHECKPOINT_ELSEWHERE, Obstacle.FOREIGN_GPU),
}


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
    #: Whether its owner's quota holds it back.
    over_quota: bool = False

    @property
    def is_for_others(self) -> bool:
        """Whether other jobs are in its way, as far as is known."""
        return not self.over_quota and (not self.obstacles or bool(self.obstacles.keys() - _FIXED))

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


class Promise(Struct, frozen=True):
    """A place that a job is to have once others have stopped."""

    allocations: tuple[Allocation, ...]
    wait: Wait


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
    #: The jobs for which others are stopping, and which the next round is to serve first.
    promised: dict[str, Promise] = {}
    #: The job for which nodes are being kept.
    reserved_for: str | None = None
    #: Whether more could start, and has been left to the next round.
    is_cut_short: bool = False
    #: The trained model that decided it, if one did.
    model: str | None = None

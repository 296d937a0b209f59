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
    GPU_TYPE = "gpu_type"
    CHECKPOINT_ELSEWHERE = "checkpoint_elsewhere"
    SUSPENDED_ELSEWHERE = "suspended_elsewhere"
    GPUS = "gpus"
    GPU_MEMORY = "gpu_memory"
    FOREIGN_GPU = "foreign_gpu"
    CPUS = "cpus"
    MEMORY = "memory"
    #: The node has the devices, but not the cache, bandwidth or exclusive use that is wanted.
    CACHE = "cache"
    RESERVED = "reserved"
    #: An admin has booked the node for others, and the job might not be gone by then.
    BOOKED = "booked"
    OVERLOADED = "overloaded"
    #: The node fits some of the job's tasks, but the cluster does not fit them all.
    PARTIAL = "partial"


#: Obstacles that remain when other jobs end.
_FIXED = {
    *(Obstacle.NODE_DOWN, Obstacle.LABEL, Obstacle.OWNER, Obstacle.TOO_SMALL, Obstacle.GPU_TYPE),
    *(Obstacle.CHECKPOINT_ELSEWHERE, Obstacle.SUSPENDED_ELSEWHERE, Obstacle.FOREIGN_GPU),
    Obstacle.BOOKED,
}


class Wait(Struct, frozen=True, omit_defaults=True):
    """Why the first job of a job class did not start. The reason applies to the whole class."""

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
    #: Jobs to stop and start again later, and jobs to suspend in place.
    preemptions: list[str] = []
    suspensions: list[str] = []
    #: For preempted jobs that migrate, the node of each task.
    destinations: dict[str, tuple[str, ...]] = {}
    #: For jobs that are stopped so as to go on on another type of GPU, that type.
    moves: dict[str, str] = {}
    #: Jobs to stop so that they can start again at another size.
    resizes: list[str] = []
    #: New batch sizes of running jobs, which take no restart.
    batches: dict[str, int] = {}
    #: Starts that will follow once other jobs have stopped. The scheduler does not act on them.
    claims: list[Start] = []
    #: By job class.
    waits: dict[str, Wait] = {}
    #: The jobs for which others are stopping. The next pass serves them first.
    promised: dict[str, Promise] = {}
    #: The job that holds the reservation, and whether it has waited enough to have it kept.
    reserved_for: str | None = None
    is_overdue: bool = False
    #: Whether the pass ran out of budget while more jobs could start.
    is_cut_short: bool = False
    #: The trained model that decided it, if one did.
    model: str | None = None

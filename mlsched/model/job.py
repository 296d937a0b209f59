"""A job, its attempts and their tasks, as the scheduler records them."""

from enum import StrEnum

from msgspec import Struct, field
from msgspec.structs import replace

from mlsched.model.cache import CacheShare
from mlsched.model.messages import EarlyStop, Notes, Signal
from mlsched.model.progress import Progress
from mlsched.model.spec import JobSpec, Shape


class State(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    #: Its processes live, and hold only memory.
    SUSPENDED = "suspended"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self in ("succeeded", "failed", "cancelled")

    @property
    def is_waiting(self) -> bool:
        return self in ("queued", "suspended")


class Reason(StrEnum):
    """Why an attempt ended, other than by completing its work."""

    CONVERGED = "converged"
    TARGET = "target"
    HALVED = "halved"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    RESIZED = "resized"
    REQUEUED = "requeued"
    #: For a task of a gang: another task has failed, or the workers no longer need this server.
    PEER_FAILED = "peer_failed"
    WORKERS_DONE = "workers_done"
    #: The node returned the task without starting it. A message means that the node is at fault.
    DECLINED = "declined"
    EXIT_CODE = "exit_code"
    OUT_OF_MEMORY = "out_of_memory"
    WRONG_GPU = "wrong_gpu"
    TIME_LIMIT = "time_limit"
    IDLE = "idle"
    DIVERGED = "diverged"
    TARGET_UNREACHABLE = "target_unreachable"
    LAUNCH_FAILED = "launch_failed"
    REJECTED = "rejected"
    DEPENDENCY_FAILED = "dependency_failed"
    SUPERVISOR_LOST = "supervisor_lost"
    NODE_LOST = "node_lost"


#: A job that ends for one of these has succeeded.
EARLY_STOPS = (Reason.CONVERGED, Reason.TARGET, Reason.HALVED)
RULE_STOPS = (*EARLY_STOPS, Reason.DIVERGED, Reason.TARGET_UNREACHABLE)


class Allocation(Struct, frozen=True, omit_defaults=True):
    """What one task books. Slots index the node's `cpus` and `gpus`."""

    node: str
    cpu_slots: tuple[int, ...]
    gpu_slots: tuple[int, ...] = ()
    #: The memory booked on each GPU; None books whole GPUs.
    gpu_mem_mib: int | None = None
    mem_mib: int = 0
    caches: tuple[CacheShare, ...] = ()
    #: Set on a job's first task while the job is being profiled: the spread at which it runs.
    trial: int = 0
    #: From the order to suspend the task: what it held while it ran.
    resumes_as: "Allocation | None" = None


class Usage(Struct, frozen=True, omit_defaults=True):
    """What a task uses now; once it has ended, its total CPU time and its peak memory."""

    cpu_seconds: float = 0
    cpu_percent: float = 0
    mem_mib: int = 0
    #: By the UUID of the GPU.
    gpu_mem_mib: dict[str, int] = {}
    #: How long it has done nothing.
    idle_seconds: float = 0


class Outcome(Struct, frozen=True, omit_defaults=True):
    """How a task ended, as its node saw it."""

    exit_code: int | None = None
    reason: Reason | None = None
    message: str | None = None
    #: From the start of the command to its end, on the node's clock.
    run_seconds: float | None = None
    #: Whether it left files on its node's storage that another attempt would need.
    saved_state: bool = False
    usage: Usage = field(default_factory=Usage)
    log_bytes: int = 0
    metrics_bytes: int = 0
    #: The signal that ended the command, if one did.
    signal: int = 0
    #: Whether the memory that it ran out of was a GPU's.
    is_gpu_full: bool = False


class Site(Struct, frozen=True):
    """Where a started task lives on its node."""

    pid: int
    workdir: str
    checkpoint_dir: str
    #: `cgroup` or `polling`, if it has a memory limit.
    mem_enforcement: str | None = None
    #: Whether its supervisor takes orders to suspend it.
    suspends: bool = False
    #: Whether it takes signals, a new time limit and further clients.
    takes_requests: bool = False
    #: Whether it runs the commands of `mlsched exec`.
    takes_commands: bool = False


class Task(Struct, omit_defaults=True):
    key: str
    allocation: Allocation
    #: Real device numbers.
    cpus: tuple[int, ...]
    gpus: tuple[int, ...] = ()
    gpu_uuids: tuple[str, ...] = ()
    account: str | None = None
    on_root_node: bool = False
    site: Site | None = None
    outcome: Outcome | None = None
    ended_at: float | None = None
    #: Whether its node has confirmed that it can start it.
    ready: bool = False
    #: How far into the task's metrics the scheduler has read, so that repeats are dropped.
    metrics_offset: int = 0
    notes: Notes = Notes()


class Attempt(Struct, omit_defaults=True):
    placed_at: float
    tasks: list[Task]
    started_at: float | None = None
    finished_at: float | None = None
    #: The job's time running and in the queue before this attempt, so that no sum is needed.
    ran_before: float = 0.0
    waited_before: float = 0.0
    worker_seconds_before: float = 0.0
    #: The number of worker tasks, and the first port of the attempt's range.
    workers: int = 1
    port: int = 0
    #: Whether the tasks must wait to start, because some of their nodes are not ready.
    at_barrier: bool = field(default=False, name="held")
    #: The task whose reports count, and whether they have shown its speed yet.
    reporter: int | None = None
    measured: bool = False
    #: Why the scheduler has asked it to stop.
    stop: Reason | None = None
    #: The latest early stop. It stays after `stop` is cleared for a job that goes on working.
    early_stop: Reason | None = None
    early_order: EarlyStop | None = None
    #: The early stop that the rule calls for, postponed until there is evidence that the job saves.
    withheld: Reason | None = None
    #: Whether it started on hardware that was reserved for a job ahead of it.
    backfilled: bool = False
    #: The (epoch, step) of its first report, where the script gave either.
    first_position: tuple[float, float] | None = None
    #: From its start to its first report.
    startup_seconds: float | None = None
    #: Whether the stop was that of its `--under-load` rule.
    stopped_for_load: bool = False
    #: Whether it kept the work of the attempt before; None while nothing shows either way.
    resumed: bool | None = None
    #: The trained model that started it, if one did.
    model: str | None = None
    #: The cores that a persistent job asks for; 0 until it is ready.
    wanted_cores: int = field(default=0, name="wants")
    #: The cores and GPUs charged to the owner, from `rebooked_at` if set, or else `placed_at`.
    cores: int = 0
    #: The extra cores that the attempt's memory counts as, in fair share and quotas.
    memory_excess: int = 0
    gpus: float = 0.0
    rebooked_at: float | None = None
    #: The type of its first GPU, its smallest card's memory, and its cards' mean weight.
    gpu_type: str = ""
    card_mib: int = 0
    gpu_weight: float = 1.0
    #: The time of an iteration, as last measured.
    iteration_seconds: float | None = None
    #: The number of the latest order to suspend it (odd) or to let it run (even).
    suspension: int = 0
    #: Since when it has held no devices, and the total and the count of earlier such times.
    suspended_at: float | None = None
    suspended_before: float = 0.0
    resumptions: int = 0
    #: When and why a suspension last failed.
    refusal: tuple[float, str] | None = None
    #: The latest signals that its owner has sent, by serial number.
    signals: dict[int, Signal] = {}
    #: Since when it has done nothing, once that is long; and when its owner was last told so.
    idle_since: float | None = None
    idle_told_at: float | None = None

    @property
    def is_frozen(self) -> bool:
        """Whether it is suspended, or about to be."""
        return self.suspension % 2 == 1

    def suspended_seconds(self, now: float) -> float:
        if self.suspended_at is None:
            return self.suspended_before
        return self.suspended_before + max(0.0, (self.finished_at or now) - self.suspended_at)

    @property
    def culprit(self) -> Task | None:
        """The task that decides the attempt's outcome: the first to end for a reason of its own."""
        ended = [task for task in self.tasks if task.outcome]
        reasons = {task.key: task.outcome.reason for task in self.tasks if task.outcome}
        own = [
            t
            for t in ended
            if reasons[t.key] not in (None, Reason.PEER_FAILED, Reason.WORKERS_DONE)
        ]
        if self.stop in (Reason.PREEMPTED, Reason.RESIZED):
            # A task may crash because the others have obeyed and gone.
            own = [task for task in own if reasons[task.key] is self.stop] or own
        elif obeyed := [task for task in own if reasons[task.key] in EARLY_STOPS]:
            # A crash in the last save is a failure, unless the stop itself killed a peer.
            killed = any(task.outcome and task.outcome.exit_code for task in obeyed)
            excused = (*EARLY_STOPS, Reason.EXIT_CODE if killed else None)
            own = [task for task in own if reasons[task.key] not in excused] or obeyed
        # The peers of a task that runs out of memory may exit before it does.
        own = [task for task in own if reasons[task.key] is Reason.OUT_OF_MEMORY] or own
        return min(own, key=lambda task: task.ended_at or 0, default=ended[0] if ended else None)

    @property
    def cause(self) -> Outcome | None:
        return culprit.outcome if (culprit := self.culprit) else None

    def run_seconds(self, now: float) -> float:
        if self.started_at is None:
            return 0.0
        seconds = (now if self.finished_at is None else self.finished_at) - self.started_at
        return max(0.0, seconds - self.suspended_seconds(now) if self.suspension else seconds)


class Priority(Struct, frozen=True, omit_defaults=True):
    value: float = 0.0
    #: The summands of `value`.
    terms: dict[str, float] = {}
    #: What the terms were computed from.
    factors: dict[str, float | None] = {}
    #: When time alone will have changed it; None for never.
    until: float | None = None


def first_slurm_ids(job_id: str) -> tuple[int, int]:
    """The Slurm ids of a job that was stored without any, derived from its id."""
    number, dot, index = job_id.rpartition("-")[2].partition(".")
    return int(number), int(number) * 1_000_000 + int(index) if dot else int(number)


class Job(Struct, omit_defaults=True):
    id: str
    user: str
    number: int
    spec: JobSpec
    submitted_at: float
    state: State
    reason: Reason | None = None
    message: str | None = None
    exit_code: int | None = None
    finished_at: float | None = None
    attempts: list[Attempt] = []
    progress: Progress = field(default_factory=Progress)
    priority: Priority = field(default_factory=Priority)
    #: The storage that holds its checkpoint. It resumes only on nodes that have it.
    storage: str | None = None
    #: The same by task index, for each other task that saved something.
    task_storage: dict[int, str] = {}
    #: The size that it asked for, while it runs at another.
    asked: Shape | None = None
    #: The jobs of `--after` that have not ended yet.
    awaits: list[str] = []
    #: How often it has been placed on nodes, declined tries included. Part of each task key.
    placements: int = 0
    retries_used: int = 0
    #: Attempts that failed through no fault of the job's, and that used up no retry.
    losses: int = 0
    #: The end of the backoff before a retry, or the time at which the job asked to begin.
    not_before: float | None = None
    #: The job class, while the job is queued. The reason for waiting is stored per class.
    job_class: str | None = field(default=None, name="lane")
    #: What a persistent job has announced: its port, and details for its controller. It keeps
    #: them through restarts.
    port: int = 0
    details: dict[str, str] = {}
    #: Whether its owner keeps it out of the queue. A running job is suspended for that.
    held: bool = False
    #: How many rungs of successive halving it has reached.
    rungs: int = 0
    #: Whether it is `held` by its sweep, and not by its owner, until the other jobs have run.
    is_set_aside: bool = False
    #: Whether it is `held` for being idle, until its owner returns.
    is_dormant: bool = False
    #: About how much longer it would have run, if a stop rule had not ended it.
    saved_seconds: float | None = None
    #: The cluster-wide numbers of the submission and of the job. They differ in an array.
    slurm_ids: tuple[int, int] | None = None
    #: The Unix user id that `scancel` gave.
    cancelled_by: int | None = None

    @property
    def folder(self) -> str:
        return self.spec.folder_of(self.id)

    @property
    def slurm_numbers(self) -> tuple[int, int]:
        """Its `slurm_ids`, even if it was stored without any."""
        return self.slurm_ids or first_slurm_ids(self.id)

    @property
    def slurm_id(self) -> int:
        return self.slurm_numbers[1]

    @property
    def serial(self) -> tuple[float, int, int]:
        """For sorting jobs by age."""
        element = self.spec.element
        return self.submitted_at, self.number, element.index if element else 0

    @property
    def attempt(self) -> Attempt | None:
        """The attempt that is under way, even if it is suspended."""
        last = self.attempts[-1] if self.attempts else None
        return last if last and last.finished_at is None else None

    @property
    def holds_devices(self) -> bool:
        last = self.attempts[-1] if self.attempts else None
        return last is not None and last.finished_at is None and last.suspended_at is None

    @property
    def suspensions(self) -> int:
        return sum(each.resumptions + (each.suspended_at is not None) for each in self.attempts)

    @property
    def started_at(self) -> float | None:
        return next((a.started_at for a in self.attempts if a.started_at is not None), None)

    @property
    def family(self) -> str:
        return f"{self.user}/{self.spec.family}"

    def run_seconds(self, now: float) -> float:
        last = self.attempts[-1] if self.attempts else None
        return last.ran_before + last.run_seconds(now) if last else 0.0

    def worker_seconds(self, now: float) -> float:
        last = self.attempts[-1] if self.attempts else None
        return last.worker_seconds_before + last.workers * last.run_seconds(now) if last else 0.0

    def shaped(self, shape: Shape) -> "Job":
        """A copy of the job at another size, for trying placements."""
        return replace(self, spec=self.spec.shaped(shape))

    def on_gpu_type(self, name: str) -> "Job":
        """A copy of the job that takes only this type of GPU, for trying placements."""
        return replace(self, spec=replace(self.spec, on_gpu_type=name))

    def waited_seconds(self, now: float) -> float:
        """All of its time in the queue: before and between attempts, and suspended."""
        if not self.attempts:
            return max(0.0, (self.finished_at or now) - self.submitted_at)
        last = self.attempts[-1]
        waited = last.waited_before + (last.suspended_seconds(now) if last.suspension else 0.0)
        if last.finished_at is None:
            return waited
        return waited + max(0.0, (self.finished_at or now) - last.finished_at)

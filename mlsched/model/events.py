"""The events that the scheduler handles. Any may arrive twice, so each is idempotent."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, field

from mlsched.model.arrays import MAX_JOBS, ArrayRecord
from mlsched.model.cache import CacheProfile
from mlsched.model.job import Job, Outcome, Site, State
from mlsched.model.members import Member
from mlsched.model.messages import Notes, Signal
from mlsched.model.node import Booking, NodeSpec, Reading
from mlsched.model.progress import Doubt
from mlsched.model.shares import Quota
from mlsched.model.spec import JobSpec
from mlsched.model.values import MAX_SECONDS

OutputKind = Literal["log", "metrics"]

MOST_FOLDERS = 1000
Token = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class _Event(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Submitted(_Event, frozen=True):
    number: int
    spec: JobSpec
    #: The jobs of an array have the numbers that follow.
    slurm_id: int = 0
    #: The scheduler fills in the states of jobs in `spec.after` that have left its memory.
    earlier: dict[str, State] = {}


class SubmittedUnreadable(_Event, frozen=True):
    """A submission that has an id, and a spec that cannot be decoded."""

    number: int
    problem: str


class CancelRequested(_Event, frozen=True):
    job: str
    uid: Annotated[int, Meta(ge=0, lt=2**32)] | None = None


class RequeueRequested(_Event, frozen=True):
    """Stops a running job or array, and puts it back in the queue."""

    job: str
    hold: bool = False
    #: In place of that: those of its jobs that have finished, and are to run again.
    finished: Annotated[tuple[str, ...], Meta(max_length=MAX_JOBS)] = ()


class Revived(_Event, frozen=True):
    """The scheduler's own sequel to that, with the records that had left its memory."""

    jobs: list[Job]
    array: ArrayRecord | None


class SignalRequested(_Event, frozen=True):
    job: str
    signal: Signal


class Amended(_Event, frozen=True):
    """Changes a job or an array. A field that is None stays unchanged."""

    job: str
    held: bool | None = None
    #: Whether `held` applies to running jobs too, which are then suspended.
    pauses: bool = False
    #: Whether the owner has returned to a job that may have been suspended for being idle.
    wakes: bool = False
    urgency: Annotated[int, Meta(ge=1, le=10)] | None = None
    #: 0 takes the deadline away.
    deadline_at: Annotated[float, Meta(ge=0, lt=1e12)] | None = None
    #: 0 takes the limit away.
    time_seconds: Annotated[float, Meta(ge=0, le=MAX_SECONDS)] | None = None
    name: Annotated[str, Meta(pattern=r"^[^\x00]{1,200}\Z")] | None = None


class Configured(_Event, frozen=True):
    """Changes some entries of a job's `config`."""

    job: str
    changes: dict[str, str]
    #: The change applies only if the config still has these values.
    expected: dict[str, str] = {}


class OutputRequested(_Event, frozen=True):
    """A client wants output that only the node's disk still holds."""

    node: str
    task: str
    kind: OutputKind
    offset: Annotated[int, Meta(ge=0, lt=2**62)]


class FoldersRequested(_Event, frozen=True):
    """A client wants to know what its owner's jobs have left on a node, or to have some deleted."""

    node: str
    token: Token
    delete: Annotated[tuple[str, ...], Meta(max_length=MOST_FOLDERS)] = ()


class AttachRequested(_Event, frozen=True):
    """A client wants to run a command inside a running task."""

    node: str
    task: str
    token: Token


JobChange = CancelRequested | Amended | RequeueRequested | SignalRequested


class Relayed(_Event, frozen=True):
    """What a running task asks for in its owner's name: changes to jobs, or a new job."""

    task: str
    #: Names the answer, and makes a repeated submission harmless.
    token: Token
    changes: tuple[JobChange, ...] = ()
    spec: JobSpec | None = None
    blobs: dict[str, bytes] = {}


class ReaderRequested(_Event, frozen=True):
    """A running task wants to read the queue, which its node's own credential may not."""

    task: str
    token: Token
    password_sha256: Sha256


class Answer(Struct, frozen=True, omit_defaults=True):
    """The scheduler's reply to a task: the new job's numbers, or why nothing was done."""

    number: int = 0
    slurm_id: int = 0
    error: str | None = None


class NodeJoined(_Event, frozen=True):
    spec: NodeSpec
    reading: Reading


class NodeMeasured(_Event, frozen=True):
    reading: Reading


class NodeLeft(_Event, frozen=True):
    pass


class TaskReady(_Event, frozen=True):
    task: str


class TaskStarted(_Event, frozen=True):
    task: str
    seconds_ago: float
    site: Site


class TaskEnded(_Event, frozen=True):
    task: str
    seconds_ago: float
    outcome: Outcome


class TaskNoted(_Event, frozen=True):
    task: str
    notes: Notes


class Context(Struct, frozen=True, omit_defaults=True):
    """What is known of the run of training that a report belongs to."""

    #: The index of the training run, such as a fold, from 0 in each attempt.
    segment: int = 0
    total_steps: float | None = None
    doubt: Doubt | None = None
    #: Whether what came before this segment was no part of the training.
    discards: bool = False
    #: Whether the script has gone back to a checkpoint, and has given this step before.
    redone: bool = False
    #: Whether a trainer's hook knows that the job has kept its earlier work.
    resumed: bool = False
    #: Whether the validation value is a test score, used only if there is no validation score.
    is_test: bool = False


class Sample(Struct, frozen=True, array_like=True):
    """One report. A value is None when absent and "nan" when not finite, which JSON lacks."""

    step: float
    #: Since the task started.
    seconds: float
    training: float | Literal["nan"] | None = None
    validation: float | Literal["nan"] | None = None
    epoch: float | None = None
    #: Whether `step` is only a count of reports.
    counted: bool = False
    #: What the torch helper measures.
    batch: float | None = None
    iteration_seconds: float | None = None
    noise_scale: float | None = None
    #: The training loss, of a job that watches another value.
    loss: float | Literal["nan"] | None = None
    context: Context = Context()
    #: The latest learning rate, and whether the trainer says that no schedule will lower it.
    rate: float | None = None
    is_rate_fixed: bool = False


class Reported(_Event, frozen=True):
    task: str
    #: Grows with each batch of a task, so that repeats can be dropped.
    offset: int
    samples: list[Sample]
    #: The script's own names for the training and the validation metric.
    training_name: str | None = None
    validation_name: str | None = None


class Profiled(_Event, frozen=True):
    task: str
    profile: CacheProfile = field(name="sweep")


class Paused(_Event, frozen=True):
    """Start nothing for a while; 0 seconds ends a pause."""

    seconds: float


class NodeDrained(_Event, frozen=True):
    node: str
    #: None resumes the node.
    reason: str | None


class NodesBooked(_Event, frozen=True):
    booking: Booking
    nodes: tuple[str, ...]


class BookingCancelled(_Event, frozen=True):
    id: str


class NodeForgotten(_Event, frozen=True):
    node: str


class PolicyChosen(_Event, frozen=True):
    name: str
    #: A model file, in place of the one that ships.
    weights: bytes = b""
    #: Set by retraining: ignore this event unless the count of policy choices is still this.
    after_choices: int | None = None


class MemberChanged(_Event, frozen=True):
    name: str
    member: Member | None


class QuotaChanged(_Event, frozen=True):
    user: str
    quota: Quota | None


class EnrolRequested(_Event, frozen=True):
    """A new node, holding the join credential, asks for one of its own."""

    node: str
    password_sha256: Sha256


UserRequest = JobChange | Configured | OutputRequested | FoldersRequested | AttachRequested
UserEvent = Submitted | SubmittedUnreadable | UserRequest
TaskEvent = TaskReady | TaskStarted | TaskEnded | TaskNoted | Reported | Profiled
NodeEvent = NodeJoined | NodeMeasured | NodeLeft | TaskEvent | Relayed | ReaderRequested
NodeChange = NodeDrained | NodeForgotten | NodesBooked | BookingCancelled
AdminEvent = Paused | NodeChange | MemberChanged | QuotaChanged | PolicyChosen
Event = UserEvent | NodeEvent | AdminEvent | EnrolRequested | Revived
#: These events neither free nor request resources, so they trigger no scheduling pass.
CALM_EVENTS = (
    Reported,
    TaskStarted,
    NodeMeasured,
    OutputRequested,
    FoldersRequested,
    AttachRequested,
)


class Envelope(NamedTuple):
    event: Event
    #: The user or node whose stream carried the event. An event cannot name its own sender.
    sender: str
    at: float

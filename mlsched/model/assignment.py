"""What the scheduler tells a node about one task."""

from msgspec import Struct, field

from mlsched.model.cache import CacheShare
from mlsched.model.job import Reason
from mlsched.model.messages import Announcement, EarlyStop, Notes, Signal
from mlsched.model.spec import JobSpec


class Assignment(Struct, frozen=True, omit_defaults=True):
    """One task that a node should be running."""

    key: str
    spec: JobSpec
    cpus: tuple[int, ...]
    gpu_uuids: tuple[str, ...]
    grace_seconds: float
    #: Counted from 1.
    attempt: int
    #: Distinguishes the job from one that had the same id before a restore.
    submitted_at: float
    #: The Unix account to run it as; None for the node's own.
    account: str | None = None
    #: Whether the node ran as root when the task was placed. The access check relied on that.
    on_root_node: bool = False
    #: Where to count on from, for a script whose reports carry no step.
    last_step: float = 0
    started: bool = False
    stop: Reason | None = None
    early_order: EarlyStop | None = None
    #: As in `Attempt`, and whether a task that calls `should_stop` is to refuse the suspension.
    suspension: int = 0
    may_save_instead: bool = False
    #: What the scheduler has heard from its supervisor.
    notes: Notes = Notes()
    #: At the barrier, the node does not start the task and only reports that it is ready.
    at_barrier: bool = field(default=False, name="held")
    ready: bool = False
    port: int = 0
    #: The address of the first task's node, then that of one other node of the gang. An empty
    #: address means Redis's machine.
    addresses: tuple[str, ...] = ()
    #: The address of every task, if they differ and each task has a port.
    peers: tuple[str, ...] = ()
    caches: tuple[CacheShare, ...] = ()
    profile: bool = False
    #: For a persistent job: its cores in the order in which they were granted, and what it has
    #: announced so far.
    granted_cpus: tuple[int, ...] = ()
    announced: Announcement | None = None
    slurm_ids: tuple[int, int] | None = None
    #: Abandoned placements that may still be running, each with whether it shares this storage.
    replaces: tuple[tuple[int, bool], ...] = ()
    signals: dict[int, Signal] = {}
    #: For a batch script: each worker's node, that node's address, and the cores booked there.
    hosts: tuple[tuple[str, str, int], ...] = ()

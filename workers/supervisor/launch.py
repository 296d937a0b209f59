"""What a node tells a supervisor to run, and the two errors of a launch that fails."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict


class ContainerOrder(TypedDict):
    name: str
    image: str
    #: The programs to try, and their own environment.
    engines: list[str]
    variables: dict[str, str]
    is_apptainer: bool
    #: The folders that the container sees, at the same paths.
    mounts: list[str]
    #: The owner's home folder, if it is to be one of them.
    home: list[str]
    gpus: list[str]


class Entrance(NamedTuple):
    """How a client's further command gets into a task's container."""

    control: str
    #: What goes in front of the command, without a terminal and with one.
    command: list[str]
    with_terminal: list[str]
    #: The node's socket and the task's key, if the engine's client runs with the node's rights.
    node: tuple[str, str] | None = None


class Launch(NamedTuple):
    command: list[str]
    env: dict[str, str]
    umask: int | None
    attempt: int
    submitted_at: float
    #: The uid, gid and groups to run as, if not the supervisor's own.
    account: tuple[int, int, list[int]] | None
    workdir: str
    checkpoint_dir: str
    #: The folder through which the job and its supervisor communicate.
    control_dir: str
    #: Where the snapshot is to be unpacked.
    tree: str | None
    cpus: list[int]
    mem_mib: int | None
    #: By controller, the cgroup to make.
    cgroups: dict[str, str]
    #: By name, such as `stack`, each soft and hard limit.
    limits: dict[str, tuple[int, int]]
    #: The name of the attempt's temporary folders.
    scratch: str
    time_seconds: float | None
    grace_seconds: float
    metric: str
    metric_regex: str | None
    last_step: float
    log_limit_bytes: int
    #: The named pipe that wakes the node when the task has news.
    wake_pipe: str
    #: Where to try to make its TMPDIR. Empty if the job has set its own.
    tmp_parents: Sequence[str] = ()
    #: Whether the node may give it a private /dev/shm.
    may_mount: bool = False
    #: The device numbers of the GPUs that it was not given.
    denied_devices: Sequence[int] = ()
    container: ContainerOrder | None = None
    #: Whether other tasks may be using the job's folder at the same time.
    has_peers: bool = False
    #: The size of the task's terminal, if it has one: `ROWS COLUMNS`.
    terminal: str | None = None
    #: Whether a client sends its standard input.
    takes_input: bool = False
    #: The socket on which the node takes the connections that the job makes to it.
    node_socket: str = ""
    #: What to put into the control folder, by name.
    files: Mapping[str, str] = {}
    #: Addresses by name, for the job's own /etc/hosts.
    hosts: Mapping[str, str] = {}
    #: What a client's further command is run with, given a token.
    attach_command: Sequence[str] = ()
    #: The signal that warns of the time limit, its target, and how many seconds earlier.
    warning: tuple[int, str, float] | None = None
    #: Whether a stop rule may end the job, so that evidence of saving is needed.
    has_rule: bool = False
    #: Whether the scheduler needs to know if the job calls `should_stop`.
    is_preemptible: bool = False
    is_resizable: bool = False
    #: Whether its driver allows the task to be suspended.
    may_suspend: bool = False
    #: Whether the job gets a pipe on which to announce its port and the cores that it wants.
    takes_announcements: bool = False
    #: Whether the job resumes in the folder of an earlier job.
    resumes: bool = False
    #: Whether the job may be given up here, and started elsewhere.
    may_restart: bool = False
    #: Earlier placements that may still run, each with whether its node has this one's storage.
    replaces: Sequence[tuple[int, bool]] = ()


class LaunchFailed(Exception):
    """Something is wrong with the job."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class NodeFault(Exception):
    """Something is wrong with the node. The command has not run, so it may go elsewhere."""

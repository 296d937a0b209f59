"""Starting a task's command, and saying exactly why when that fails."""

import errno
import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

from .folder import TaskFolder


@dataclass(frozen=True)
class Launch:
    """What a node tells a supervisor."""

    command: list[str]
    env: dict[str, str]
    workdir: str
    checkpoint_dir: str
    #: Where the snapshot is, or is to be, unpacked.
    tree: str | None
    cpus: list[int]
    mem_mib: int | None
    cgroup: str | None
    time_seconds: float | None
    grace_seconds: float
    metric: str
    metric_regex: str | None
    last_step: float
    log_limit_bytes: int
    #: The node's pipe, for saying that there is news.
    wake_pipe: str


class LaunchFailed(Exception):
    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def start(
    launch: Launch, folder: TaskFolder, output: int, prepare: Callable[[], None] | None
) -> subprocess.Popen[bytes]:
    try:
        # Pinned here, so that the job inherits it and pays for its own supervision.
        os.sched_setaffinity(0, launch.cpus)
    except OSError as error:
        raise LaunchFailed(f"cannot pin to cores {launch.cpus}: {error.strerror}") from None
    _make_folders(launch, folder)
    try:
        return subprocess.Popen(
            launch.command,
            cwd=launch.workdir,
            env=launch.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=prepare,
        )
    except OSError as error:
        raise _diagnose(launch, error) from None
    except (subprocess.SubprocessError, ValueError) as error:
        raise LaunchFailed(f"cannot start the command: {error}") from None


def _make_folders(launch: Launch, folder: TaskFolder) -> None:
    try:
        os.makedirs(launch.checkpoint_dir, exist_ok=True)
        if launch.tree:
            if not os.path.isdir(launch.tree):
                from .snapshot import unpack

                unpack(folder.snapshot, launch.tree)
            os.makedirs(launch.workdir, exist_ok=True)
    except OSError as error:
        raise LaunchFailed(f"cannot prepare the job's folders: {error}") from None
    if not os.path.isdir(launch.workdir):
        raise LaunchFailed(
            f"working folder {launch.workdir} does not exist on the node; "
            "use --cwd, or ship the folder with --snapshot"
        )


def _diagnose(launch: Launch, error: OSError) -> LaunchFailed:
    program = launch.command[0]
    local = os.path.join(launch.workdir, program)
    if error.filename == launch.workdir != program:
        return LaunchFailed(f"cannot enter working folder {launch.workdir}: {error.strerror}")
    if error.errno == errno.ENOENT:
        found = local if "/" in program else shutil.which(program, path=launch.env.get("PATH"))
        if found and os.path.isfile(found):
            hint = "; the interpreter on its #! line is missing, or the file has Windows line ends"
        elif os.path.isfile(local):
            prefix = "python " if program.endswith(".py") else "./"
            hint = f"; it is in the folder, so try {prefix}{program}"
        elif " " in program:
            hint = "; give each argument separately, without quotes around the whole command"
        else:
            hint = ""
        return LaunchFailed(f"command not found: {program}{hint}", 127)
    hints: dict[int | None, str] = {
        errno.EACCES: "; it may need `chmod +x`, or its interpreter in front",
        errno.ENOEXEC: "; it needs a #! line, or its interpreter in front",
    }
    return LaunchFailed(f"cannot run {program}: {error.strerror}{hints.get(error.errno, '')}", 126)

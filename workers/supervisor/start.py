"""Starting a task's command, and saying exactly why when that fails."""

import errno
import os
import resource
import shutil
import subprocess
from collections.abc import Callable
from typing import Any

from mlsched.attach.stdio import take_terminal

from .account import Account, acting_as
from .isolation import Isolation
from .launch import Launch, LaunchFailed, NodeFault
from .scratch import Scratch

_EXHAUSTED = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_CANNOT_ENTER = "cannot enter a job's cgroup, mounts or account"


def start(
    launch: Launch,
    source: int,
    output: int,
    isolation: Isolation,
    scratch: Scratch,
    inherited: tuple[int, ...] = (),
    *,
    is_first: bool = True,
) -> subprocess.Popen[bytes]:
    account = Account(*launch.account) if launch.account else None
    limits = {
        getattr(resource, f"RLIMIT_{n.upper()}"): (s, h) for n, (s, h) in launch.limits.items()
    }
    limits = {kind: pair for kind, pair in limits.items() if pair != resource.getrlimit(kind)}
    # Python code in the child needs a full fork, after which this process pays again for each page
    # that it writes to. So it goes where the child is to be, and comes back, unless it could be
    # killed there for memory or frozen with a job that runs already.
    may_visit = is_first and isolation.is_quick_to_leave and not isolation.has_hard_limit
    needs_fork = bool(launch.terminal or limits or not may_visit)

    def enter() -> None:
        isolation.enter()
        if launch.may_mount:
            scratch.enter()

    def prepare() -> None:
        if launch.terminal:
            take_terminal()
        enter()
        if account:
            account.become()
        for kind, pair in limits.items():
            resource.setrlimit(kind, pair)

    ids = dict(zip(("user", "group", "extra_groups"), account or (), strict=False))
    options: dict[str, Any] = {"preexec_fn": prepare} if needs_fork else ids

    # Not Popen's `cwd`, which would be entered with root's rights.
    with acting_as(account):
        _enter(launch.workdir)
    if account:  # so that it can open /dev/stdin and /dev/stdout
        for descriptor in {source, output} - {subprocess.DEVNULL}:
            os.fchown(descriptor, account.uid, account.gid)
    try:
        if not needs_fork:
            _as_node_fault(enter)
        return subprocess.Popen(
            launch.command,
            env=launch.env,
            stdin=source,
            stdout=output,
            stderr=output,
            pass_fds=inherited,
            start_new_session=True,
            umask=-1 if launch.umask is None else launch.umask,
            **options,
        )
    except OSError as error:
        if error.errno in _EXHAUSTED and error.filename is None:
            raise NodeFault(f"cannot start a process: {error.strerror}") from None
        with acting_as(account):
            raise _diagnose(launch, error) from None
    except subprocess.SubprocessError:
        raise NodeFault(_CANNOT_ENTER) from None
    except ValueError as error:
        raise LaunchFailed(f"cannot start the command: {error}") from None
    finally:
        if not needs_fork:
            isolation.leave()
            scratch.leave()
        os.chdir("/")


def _as_node_fault(enter: Callable[[], None]) -> None:
    try:
        enter()
    except OSError as error:
        raise NodeFault(f"{_CANNOT_ENTER}: {error.strerror}") from None


def _enter(workdir: str) -> None:
    try:
        os.chdir(workdir)
    except FileNotFoundError:
        raise LaunchFailed(
            f"working folder {workdir} does not exist on the node; "
            "use --cwd, or ship the folder with --snapshot"
        ) from None
    except OSError as error:
        raise LaunchFailed(f"cannot enter working folder {workdir}: {error.strerror}") from None


def _diagnose(launch: Launch, error: OSError) -> LaunchFailed:
    program = launch.command[0]
    found = program if "/" in program else shutil.which(program, os.F_OK, launch.env.get("PATH"))
    # A folder on PATH that the account may not search turns "not found" into "permission denied".
    if error.errno == errno.ENOENT or (error.errno == errno.EACCES and not found):
        if found and os.path.isfile(found):
            hint = "; the interpreter on its #! line is missing, or the file has Windows line ends"
        elif os.path.isfile(program):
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

"""Starting a task's command, and saying exactly why when that fails."""

import errno
import os
import resource
import shutil
import subprocess

from mlsched.attach.stdio import take_terminal

from .account import Account, acting_as
from .isolation import Isolation
from .launch import Launch, LaunchFailed, NodeFault
from .scratch import Scratch

_EXHAUSTED = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


def start(
    launch: Launch,
    source: int,
    output: int,
    isolation: Isolation,
    scratch: Scratch,
    inherited: tuple[int, ...],
) -> subprocess.Popen[bytes]:
    account = Account(*launch.account) if launch.account else None
    limits = {
        getattr(resource, f"RLIMIT_{n.upper()}"): (s, h) for n, (s, h) in launch.limits.items()
    }
    limits = {kind: pair for kind, pair in limits.items() if pair != resource.getrlimit(kind)}
    mounts_shm = launch.may_mount and scratch.shm

    def prepare() -> None:
        if launch.terminal:
            take_terminal()
        isolation.enter()
        if mounts_shm:
            scratch.enter()
        if account:
            account.become()
        for kind, pair in limits.items():
            resource.setrlimit(kind, pair)

    must_prepare = isolation.must_be_entered or account or launch.terminal or mounts_shm or limits

    # Not Popen's `cwd`, which would be entered with root's rights.
    with acting_as(account):
        _enter(launch.workdir)
    if account:  # so that it can open /dev/stdin and /dev/stdout
        for descriptor in {source, output} - {subprocess.DEVNULL}:
            os.fchown(descriptor, account.uid, account.gid)
    try:
        return subprocess.Popen(
            launch.command,
            env=launch.env,
            stdin=source,
            stdout=output,
            stderr=output,
            pass_fds=inherited,
            start_new_session=True,
            umask=-1 if launch.umask is None else launch.umask,
            preexec_fn=prepare if must_prepare else None,
        )
    except OSError as error:
        if error.errno in _EXHAUSTED and error.filename is None:
            raise NodeFault(f"cannot start a process: {error.strerror}") from None
        with acting_as(account):
            raise _diagnose(launch, error) from None
    except subprocess.SubprocessError:
        raise NodeFault("cannot enter a job's cgroup, mounts or account") from None
    except ValueError as error:
        raise LaunchFailed(f"cannot start the command: {error}") from None
    finally:
        os.chdir("/")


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

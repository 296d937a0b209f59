"""Which of a task's processes train, and which only wrap them.

In `sh -c 'torchrun train.py | tee log && publish'` the ranks train. `torchrun` and `tee` must
outlive them, and `sh` decides what comes next.
"""

import os
import signal
import time
from contextlib import suppress
from typing import NamedTuple

from . import process_tree
from .folder import read_bytes

#: These run one command after another.
_SHELLS = {"sh", "bash", "dash", "ash", "zsh", "ksh", "fish", "csh", "tcsh", "make", "xargs"}
#: These start a command, and end when it does. The last two are `workers/launchers`.
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed"),
    *("accelerate.commands.launch", "deepspeed.launcher.launch", "fabric", "horovodrun"),
    *("mpirun", "mpiexec", "orterun", "prterun", "hydra_pmi_proxy"),
    *("uv", "conda", "mamba", "micromamba", "pixi", "poetry", "pdm", "pipenv"),
    *("timeout", "time", "flock", "apptainer", "srun", "launchers"),
}
_UTILITIES = {
    *("sleep", "tee", "cat", "grep", "sed", "awk"),
    *("gawk", "mawk", "tr", "tail", "yes", "ts"),
    *("squashfuse", "squashfuse_ll", "fuse-overlayfs", "fuse2fs"),  # Apptainer's file systems
}
#: Their runtimes catch SIGTERM whatever the program does.
_ALWAYS_CATCH = {"java", "node", "julia"}


class Process(NamedTuple):
    pid: int
    name: str
    #: Signal masks, in which bit N - 1 is for signal N.
    caught: int
    ignored: int

    def catches(self, number: int) -> bool:
        return bool(self.caught >> (number - 1) & 1)

    @property
    def handles_sigterm(self) -> bool:
        return self.catches(signal.SIGTERM) and self.name not in _ALWAYS_CATCH

    @property
    def is_in_background(self) -> bool:
        """Whether a script started it with `&`, which makes a command ignore SIGINT."""
        return bool(self.ignored >> (signal.SIGINT - 1) & 1)

    @property
    def is_wrapper(self) -> bool:
        return self.name in _SHELLS or self.name in _LAUNCHERS or process_tree.is_graft(self.pid)

    @property
    def is_utility(self) -> bool:
        return self.name in _UTILITIES


def look_up(pid: int) -> Process | None:
    """Read a process from /proc. None if it has ended."""
    try:
        words = os.fsdecode(read_bytes(f"/proc/{pid}/cmdline")).split("\0")
        lines = read_bytes(f"/proc/{pid}/status").splitlines()
    except OSError:
        return None
    status = dict(line.partition(b":\t")[::2] for line in lines)
    if status[b"State"][:1] in b"ZX":
        return None
    name = os.path.basename(words[0]).lstrip("-")
    name = "apptainer" if words[0].startswith("Apptainer runtime parent") else name
    if name.startswith("python"):
        name = next((os.path.basename(word) for word in words[1:] if word[:1] != "-"), name)
        name = name if name in _LAUNCHERS else "python"
    name = name.partition(".")[0] if name.startswith("mpi") else name
    return Process(pid, name, int(status[b"SigCgt"], 16), int(status[b"SigIgn"], 16))


def started_at(pid: int) -> float:
    ticks = int((process_tree.birth(pid) or "/0").rpartition("/")[2])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age


class ProcessRoles(NamedTuple):
    #: The processes that do the work. Without any such program, the innermost shell.
    programs: list[Process]
    #: The shells above them, and the commands that those are waiting for.
    shells: list[Process]
    commands: list[int]

    @property
    def foreground(self) -> list[Process]:
        """The programs that were not started with `&`, or all if every one was."""
        return [each for each in self.programs if not each.is_in_background] or self.programs


def read_roles(leader: int) -> ProcessRoles:
    for innermost_shell in (False, True):
        roles = ProcessRoles([], [], [])
        if (top := look_up(leader)) and _walk(top, roles, innermost_shell):
            break
    return roles


def _walk(process: Process, roles: ProcessRoles, innermost_shell: bool) -> bool:
    """Add the process and its children to `roles`. Returns whether a program was found."""
    if not process.is_wrapper:
        roles.programs.extend([] if process.is_utility else [process])
        return not process.is_utility
    is_shell, found = process.name in _SHELLS, False
    downstream: set[str | None] = set()
    for child in filter(None, map(look_up, process_tree.children(process.pid))):
        # A pipe's reader, such as `tee`, ends by itself once it has passed on all the output.
        is_reader = (source := _pipe(child.pid, 0)) is not None and source in downstream
        if is_reader or _walk(child, roles, innermost_shell):
            downstream.add(_pipe(child.pid, 1))
            roles.commands.extend([child.pid] if is_shell and not is_reader else [])
            found = True
    if is_shell and (found or innermost_shell):
        (roles.shells if found else roles.programs).append(process)
        return True
    return found


def _pipe(pid: int, descriptor: int) -> str | None:
    with suppress(OSError):
        if (target := os.readlink(f"/proc/{pid}/fd/{descriptor}")).startswith("pipe:"):
            return target
    return None

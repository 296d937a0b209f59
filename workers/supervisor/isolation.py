"""Confining and measuring a task's processes without privileges: by affinity, and by polling."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle

from . import process_tree
from .folder import read_bytes
from .launch import NodeFault


def counter(path: str, name: str) -> int:
    """Read the number after a name in one of the kernel's tables."""
    with suppress(OSError, IndexError):
        return int((b"\n" + read_bytes(path)).partition(f"\n{name} ".encode())[2].split(None, 1)[0])
    return 0


class Isolation:
    #: Whether the kernel enforces the memory limit.
    has_hard_limit = False
    #: Whether `leave` may be used. In cgroup v2 each move takes milliseconds.
    is_quick_to_leave = True
    #: Whether it needs `exceeded` to be called several times a second.
    is_urgent = False
    #: The CPU time of the task's processes that are not the supervisor's descendants.
    outside_cpu_seconds = 0.0

    def __init__(self, cpus: list[int], limit_bytes: int) -> None:
        self._cpus, self._limit_bytes = cpus, limit_bytes
        self._machine_kills = counter("/proc/vmstat", "oom_kill")
        self._footprint = process_tree.Footprint()
        self._is_lifted = False
        self.peak_bytes = 0

    @property
    def enforcement(self) -> str | None:
        return ("cgroup" if self.has_hard_limit else "polling") if self._limit_bytes else None

    def pin(self) -> None:
        """Pin the supervisor itself. The job inherits that, and pays for its own supervision."""
        try:
            os.sched_setaffinity(0, self._cpus)
        except OSError as error:
            raise NodeFault(f"cannot pin to cores {self._cpus}: {error.strerror}") from None

    def move(self, cpus: list[int]) -> None:
        """Pin every thread to other cores. One that chose its own gets their counterparts."""
        counterparts = dict(zip(self._cpus, cycle(cpus)))
        self._repin(
            cpus, lambda own: {counterparts[c] for c in own} if own < counterparts.keys() else set()
        )

    def resize(self, cpus: list[int]) -> None:
        """Give more cores or fewer to a task that pins its own threads."""
        self._repin(cpus, lambda own: own.intersection(cpus))

    def _repin(self, cpus: list[int], choose: Callable[[set[int]], set[int]]) -> None:
        """The masks are read first, since a new cpuset may overwrite them."""
        if cpus == self._cpus:
            return
        masks = {}
        for pid in [os.getpid(), *self.pids()]:
            for thread in process_tree.threads(pid):
                with suppress(ProcessLookupError):
                    masks[thread] = choose(os.sched_getaffinity(thread)) or cpus
        self._allow(cpus)
        for thread, mask in masks.items():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, mask)
        self._cpus = cpus

    def _allow(self, cpus: list[int]) -> None:
        """Let the task's threads be pinned to these cores."""

    def lift_limit(self) -> None:
        """Let the task hold more than its memory limit, as its GPU's contents come to the host."""
        self._is_lifted = True

    def restore_limit(self) -> None:
        self._is_lifted = False

    def enter(self) -> None:
        """Called in the job's first process, or in the supervisor before it starts that."""

    def leave(self) -> None:
        """Undo `enter`, in the supervisor."""

    def follow(self, leader: int) -> int | None:
        """Called once the command runs. Returns its container's first process, if it has one."""
        return None

    def pids(self) -> list[int]:
        return process_tree.descendants(os.getpid())

    def freeze(self) -> bool:
        """Hold the processes so that no signal can wake them. False if that is not possible."""
        return False

    def thaw(self) -> None:
        pass

    def kill(self) -> None:
        process_tree.send(process_tree.descendants(os.getpid()), signal.SIGKILL)

    def exceeded(self, pids: list[int]) -> bool:
        """Measure the memory, and say whether the task must end for it."""
        if self._is_lifted:
            return False
        used = process_tree.resident_bytes(pids)
        if used > self.peak_bytes and (len(pids) > 1 or used > self._limit_bytes > 0):
            used = self._footprint.read(pids, used)
        self.peak_bytes = max(self.peak_bytes, used)
        if self.has_hard_limit:
            return self.killed_for_memory()
        return 0 < self._limit_bytes < self.peak_bytes

    def killed_for_memory(self) -> bool:
        """Whether the kernel has killed one of its processes for passing the limit."""
        return False

    def machine_killed(self) -> bool:
        """Whether the kernel may have killed one of them because the machine ran out of memory."""
        return counter("/proc/vmstat", "oom_kill") > self._machine_kills

    def note_end(self, status: int) -> None:
        pass

    def close(self) -> None:
        pass

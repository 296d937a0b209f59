"""Holding a task to its memory limit: by a cgroup where one is allowed, and else by polling."""

import os
from contextlib import suppress

from . import family
from .folder import read_bytes


def _counter(path: str, name: str) -> int:
    with suppress(OSError, IndexError):
        return int((b"\n" + read_bytes(path)).partition(f"\n{name} ".encode())[2].split(None, 1)[0])
    return 0


def _write(path: str, value: object) -> None:
    with open(path, "w") as file:
        file.write(str(value))


def make_cgroup(path: str, limit_bytes: int) -> None:
    """Version 1 or 2. Swap counts towards the limit, where the kernel accounts for it."""
    os.mkdir(path)
    try:
        if os.path.exists(f"{path}/memory.max"):
            _write(f"{path}/memory.max", limit_bytes)
            swap = (f"{path}/memory.swap.max", 0)
        else:
            _write(f"{path}/memory.limit_in_bytes", limit_bytes)
            swap = (f"{path}/memory.memsw.limit_in_bytes", limit_bytes)
        if os.path.exists(swap[0]):
            _write(*swap)
    except OSError:
        os.rmdir(path)
        raise


class MemoryGuard:
    def __init__(self, limit_mib: int | None, cgroup: str | None) -> None:
        self._limit_bytes = (limit_mib or 0) << 20
        self._machine_kills = _counter("/proc/vmstat", "oom_kill")
        self.cgroup = None
        self.peak_bytes = 0
        self._footprint = family.Footprint()
        if limit_mib and cgroup:
            with suppress(OSError):
                make_cgroup(cgroup, self._limit_bytes)
                self.cgroup = cgroup
        self.enforcement = "cgroup" if self.cgroup else "polling" if limit_mib else None

    def enter(self) -> None:
        """Called in the job's first process, before its command is executed."""
        _write(f"{self.cgroup}/cgroup.procs", os.getpid())

    def exceeded(self, pids: list[int]) -> bool:
        used = family.resident_bytes(pids)
        if used > self.peak_bytes and (len(pids) > 1 or used > self._limit_bytes > 0):
            used = self._footprint.read(pids, used)
        self.peak_bytes = max(self.peak_bytes, used)
        if self.cgroup:
            return self.cgroup_killed()
        return 0 < self._limit_bytes < self.peak_bytes

    def cgroup_killed(self) -> bool:
        files = ("memory.events", "memory.oom_control") if self.cgroup else ()
        return any(_counter(f"{self.cgroup}/{name}", "oom_kill") for name in files)

    def machine_killed(self) -> bool:
        """Whether the kernel has killed anything for want of memory since the task began."""
        return _counter("/proc/vmstat", "oom_kill") > self._machine_kills

    def close(self) -> None:
        if self.cgroup:
            with suppress(OSError):
                os.rmdir(self.cgroup)

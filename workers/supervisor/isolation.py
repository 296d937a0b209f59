"""Confining and measuring a task's processes: by a cgroup where one is allowed, or by polling."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle

from . import process_tree
from .folder import read_bytes
from .launch import Launch, NodeFault

_V1_LIMITS = ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes")


def _counter(path: str, name: str) -> int:
    with suppress(OSError, IndexError):
        return int((b"\n" + read_bytes(path)).partition(f"\n{name} ".encode())[2].split(None, 1)[0])
    return 0


def _write(path: str, value: object) -> None:
    with open(path, "w") as file:
        file.write(str(value))


class Isolation:
    """Pins by affinity and polls memory, which needs no privileges."""

    cgroup: str | None = None

    def __init__(self, cpus: list[int], limit_bytes: int) -> None:
        self._cpus, self._limit_bytes = cpus, limit_bytes
        self._machine_kills = _counter("/proc/vmstat", "oom_kill")
        self._footprint = process_tree.Footprint()
        self._is_lifted = False
        self.peak_bytes = 0

    @property
    def enforcement(self) -> str | None:
        return "cgroup" if self.cgroup else "polling" if self._limit_bytes else None

    def pin(self) -> None:
        """Pin the supervisor itself. The job inherits that, and pays for its own supervision."""
        try:
            os.sched_setaffinity(0, self._cpus)
        except OSError as error:
            raise NodeFault(f"cannot pin to cores {self._cpus}: {error.strerror}") from None

    def move(self, cpus: list[int]) -> None:
        """Pin every thread to other cores. One that chose its own gets their counterparts."""
        counterparts = dict(zip(self._cpus, cycle(cpus)))
        for pid in [os.getpid(), *self.pids()] if cpus != self._cpus else ():
            for thread in process_tree.threads(pid):
                with suppress(ProcessLookupError):
                    own = os.sched_getaffinity(thread)
                    chose = own < counterparts.keys()
                    os.sched_setaffinity(
                        thread, map(counterparts.__getitem__, own) if chose else cpus
                    )
        self._cpus = cpus

    def lift_limit(self) -> None:
        """Let the task hold more than its memory limit, as its GPU's contents come to the host."""
        self._is_lifted = True

    def restore_limit(self) -> None:
        self._is_lifted = False

    def enter(self) -> None:
        """Called in the job's first process, before its command is executed."""

    def pids(self) -> list[int]:
        return process_tree.descendants(os.getpid())

    def exceeded(self, pids: list[int]) -> bool:
        """Measure the memory, and say whether the task must end for it."""
        if self._is_lifted:
            return False
        used = process_tree.resident_bytes(pids)
        if used > self.peak_bytes and (len(pids) > 1 or used > self._limit_bytes > 0):
            used = self._footprint.read(pids, used)
        self.peak_bytes = max(self.peak_bytes, used)
        return self.killed_for_memory() if self.cgroup else 0 < self._limit_bytes < self.peak_bytes

    def killed_for_memory(self) -> bool:
        """Whether the kernel has killed one of its processes for passing the limit."""
        return False

    def machine_killed(self) -> bool:
        """Whether the kernel has killed anything for want of memory since the task began."""
        return _counter("/proc/vmstat", "oom_kill") > self._machine_kills

    def close(self) -> None:
        pass


class Cgroup(Isolation):
    """Version 1 or 2. The kernel enforces the memory limit, and swap counts towards it."""

    def __init__(self, cpus: list[int], limit_bytes: int, path: str) -> None:
        super().__init__(cpus, limit_bytes)
        os.mkdir(path)
        self.cgroup = path
        self._is_v2 = os.path.exists(f"{path}/memory.max")
        self._events = f"{path}/{'memory.events' if self._is_v2 else 'memory.oom_control'}"
        try:
            self._set_limit(limit_bytes)
        except OSError:
            self.close()
            raise

    def _set_limit(self, size: int | None) -> None:
        limits: Sequence[tuple[str, object]] = [
            ("memory.max", size or "max"),
            ("memory.swap.max", 0),
        ]
        if not self._is_v2:  # the limit with swap must never be below the one without
            limits = [(name, size or -1) for name in _V1_LIMITS][:: 1 if size else -1]
        for name, value in limits:
            if "sw" not in name or os.path.exists(f"{self.cgroup}/{name}"):
                _write(f"{self.cgroup}/{name}", value)

    def lift_limit(self) -> None:
        super().lift_limit()
        self._set_limit(None)

    def restore_limit(self) -> None:
        if self._is_lifted:
            super().restore_limit()
            with suppress(OSError):
                self._set_limit(self._limit_bytes)

    def enter(self) -> None:
        _write(f"{self.cgroup}/cgroup.procs", os.getpid())

    def killed_for_memory(self) -> bool:
        return _counter(self._events, "oom_kill") > 0

    def close(self) -> None:
        with suppress(OSError):
            os.rmdir(self.cgroup or "")


def isolate(launch: Launch) -> Isolation:
    limit_bytes = (launch.mem_mib or 0) << 20
    if limit_bytes and launch.cgroup:
        with suppress(OSError):
            return Cgroup(launch.cpus, limit_bytes, launch.cgroup)
    return Isolation(launch.cpus, limit_bytes)

"""A task's own cgroup, of version 1 or 2, in which the kernel enforces its allocation."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from . import device_filter
from .folder import read_bytes
from .isolation import Isolation, counter
from .memory_nodes import MemoryNodes, numbers

_V1_LIMITS = ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes")
#: A task may have half the machine's processes, so that one which forks without end leaves room.
MOST_PIDS = min(int(read_bytes(f"/proc/sys/kernel/{n}")) for n in ("pid_max", "threads-max")) // 2


def _write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def _listed(items: Iterable[int]) -> str:
    return ",".join(map(str, sorted(set(items))))


def kill(folders: Iterable[str]) -> None:
    """Kill everything in these cgroups at once, where the kernel can. No fork outruns that."""
    for folder in folders:
        with suppress(OSError):
            _write(f"{folder}/cgroup.kill", 1)


def remove(folders: Iterable[str]) -> None:
    for top in folders:
        for folder, _, _ in os.walk(top, topdown=False):  # a job may have made more below
            with suppress(OSError):
                os.rmdir(folder)


class Cgroup(Isolation):
    def __init__(
        self,
        cpus: list[int],
        limit_bytes: int,
        paths: Mapping[str, str],
        denied_devices: Sequence[int] = (),
    ) -> None:
        """`paths` has a folder for each controller. In version 2 they are all the same."""
        super().__init__(cpus, limit_bytes)
        self._paths, self._folders = paths, list(dict.fromkeys(paths.values()))
        self.has_hard_limit = bool(limit_bytes) and "memory" in paths
        self._memory_nodes: MemoryNodes | None = None
        try:
            for folder in self._folders:
                os.makedirs(folder, exist_ok=True)
            self._is_v2 = os.path.exists(f"{self._folders[0]}/cgroup.controllers")
            self.is_quick_to_leave = not self._is_v2
            self._configure(denied_devices)
        except OSError:
            self.close()
            raise

    def _set(self, name: str, value: object) -> None:
        _write(f"{self._paths[name.partition('.')[0]]}/{name}", value)

    def _configure(self, denied_devices: Sequence[int]) -> None:
        if "cpuset" in self._paths:
            parent = os.path.dirname(self._paths["cpuset"])
            name = "cpuset.mems.effective" if self._is_v2 else "cpuset.effective_mems"
            self._all_nodes = numbers(f"{parent}/{name}")
            self._memory_nodes = MemoryNodes.choose(self._cpus, self._all_nodes, self._limit_bytes)
            self.is_urgent = self._memory_nodes is not None
            nodes = self._memory_nodes.allowed if self._memory_nodes else self._all_nodes
            self._set("cpuset.mems", _listed(nodes))
            self._set("cpuset.cpus", _listed(self._cpus))
        if self.has_hard_limit:
            self._set_limit(self._limit_bytes)
        if "pids" in self._paths:
            self._set("pids.max", MOST_PIDS)
        if denied_devices and self._is_v2:
            device_filter.attach(self._paths["devices"], denied_devices)
        for device in () if self._is_v2 else denied_devices:
            self._set("devices.deny", f"c {os.major(device)}:{os.minor(device)} rwm")

    def _set_limit(self, size: int | None) -> None:
        """Swap counts towards the limit."""
        limits: Sequence[tuple[str, object]] = [
            ("memory.max", size or "max"),
            ("memory.swap.max", 0),
        ]
        if not self._is_v2:  # the limit with swap must never be below the one without
            limits = [(name, size or -1) for name in _V1_LIMITS][:: 1 if size else -1]
        for name, value in limits:
            if "sw" not in name or os.path.exists(f"{self._paths['memory']}/{name}"):
                self._set(name, value)

    def _allow_all_memory(self) -> None:
        if self._memory_nodes:
            self._set("cpuset.mems", _listed(self._all_nodes))
            self._memory_nodes = None

    def _allow(self, cpus: list[int]) -> None:
        if "cpuset" in self._paths:
            self._allow_all_memory()
            self._set("cpuset.cpus", _listed(cpus))

    def lift_limit(self) -> None:
        super().lift_limit()
        self._allow_all_memory()
        if self.has_hard_limit:
            self._set_limit(None)

    def restore_limit(self) -> None:
        if self._is_lifted and self.has_hard_limit:
            with suppress(OSError):
                self._set_limit(self._limit_bytes)
        super().restore_limit()

    def enter(self) -> None:
        # Moving only this thread spares the kernel a lock that takes milliseconds.
        for folder in self._folders:
            _write(f"{folder}/{'cgroup.procs' if self._is_v2 else 'tasks'}", 0)

    def leave(self) -> None:
        for parent in map(os.path.dirname, self._folders):
            _write(f"{parent}/tasks", 0)
        self.pin()  # a change of cpuset may undo that

    def _set_frozen(self, is_frozen: bool) -> bool:
        """Version 1's freezer is not used, as what it holds cannot be killed."""
        with suppress(OSError):
            _write(f"{self._folders[0]}/cgroup.freeze", int(is_frozen))
            return True
        return False

    def freeze(self) -> bool:
        return self._set_frozen(True)

    def thaw(self) -> None:
        self._set_frozen(False)

    def kill(self) -> None:
        kill(self._folders)
        super().kill()

    def exceeded(self, pids: list[int]) -> bool:
        with suppress(OSError):
            if self._memory_nodes and self._memory_nodes.are_short():
                self._allow_all_memory()
        return super().exceeded(pids)

    def _kills(self) -> int:
        name = "memory.events" if self._is_v2 else "memory.oom_control"
        return counter(f"{self._paths['memory']}/{name}", "oom_kill")

    def killed_for_memory(self) -> bool:
        return self.has_hard_limit and self._kills() > 0

    def machine_killed(self) -> bool:
        return self._kills() > 0 if "memory" in self._paths else super().machine_killed()

    def close(self) -> None:
        for folder in self._folders:
            try:
                os.rmdir(folder)
            except OSError:
                remove([folder])

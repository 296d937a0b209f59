"""Deciding whether each process on a GPU belongs to a task, is foreign, or is harmless."""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil

from mlsched.model.node import ForeignProcess, GpuReading
from mlsched.runtime.reporting import CONTROL_VARIABLE

from .nvml import GpuProcess, GpuSample

#: The kernel gives the first PID namespace this fixed inode number.
_HOST_NAMESPACE = "pid:[4026531836]"
#: Desktop programs that may hold a compute context, and the daemon that MPS clients share.
_HARMLESS = {
    *("Xorg", "X", "Xwayland", "gnome-shell", "kwin_wayland", "kwin_x11", "plasmashell"),
    *("gnome-remote-desktop-daemon", "nvidia-cuda-mps-server"),
}


class Holder(NamedTuple):
    """One of our tasks, on one GPU."""

    key: str
    pids: frozenset[int]


def sees_host_pids() -> bool:
    """Whether this is the host's PID namespace, the only one in which NVML's pids are valid."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid") == _HOST_NAMESPACE
    return True


class Attribution:
    """Tracks who uses one GPU. Owners are remembered, as a pid cannot always be looked up."""

    def __init__(self, threshold_mib: int, host_pids: bool, shared_with_other_nodes: bool) -> None:
        self._threshold_mib = threshold_mib
        self._host_pids = host_pids
        self._shared = shared_with_other_nodes
        #: The task key of each pid on the GPU, or None for a foreign process.
        self.owners: dict[int, str | None] = {}
        #: The tasks whose processes on this GPU were all identified by pid, and not by a guess.
        self.certain: set[str] = set()

    def read(
        self, sample: GpuSample, holders: list[Holder]
    ) -> tuple[GpuReading, Mapping[str, int]]:
        """The GPU's reading, and the MiB that each task uses on it."""
        self.owners = {p.pid: self._owner(p.pid, holders) for p in sample.processes}
        theirs = ((h, {pid for pid, key in self.owners.items() if key == h.key}) for h in holders)
        self.certain = {holder.key for holder, pids in theirs if pids and pids <= holder.pids}
        used: Counter[str] = Counter()
        foreign = []
        for process in sample.processes:
            if key := self.owners[process.pid]:
                used[key] += process.mem_mib or 0
            elif outsider := self._as_foreign(process):
                foreign.append(outsider)
        if not sample.processes and holders:
            # Some containers are shown memory and no processes.
            used.update({holder.key: sample.used_mib // len(holders) for holder in holders})
        elif not (holders or foreign):
            listed = sample.drawing_mib + sum(each.mem_mib or 0 for each in sample.processes)
            if (unlisted := sample.used_mib - listed) > 2 * self._threshold_mib:
                foreign.append(ForeignProcess(None, None, None, unlisted))
        other_mib = max(0, sample.used_mib - used.total())
        return GpuReading(
            sample.used_mib, other_mib, sample.percent, tuple(foreign), sample.error, sample.fault
        ), used

    def _owner(self, pid: int, holders: list[Holder]) -> str | None:
        if key := next((holder.key for holder in holders if pid in holder.pids), None):
            return key
        keys = [holder.key for holder in holders]
        if pid in self.owners:
            return self.owners[pid] if self.owners[pid] in keys else None
        if not keys or (self._host_pids and psutil.pid_exists(pid)):
            return None
        # The pid cannot be looked up, but it appeared while one of our tasks had the GPU.
        return next((key for key in keys if key not in self.owners.values()), keys[-1])

    def _as_foreign(self, process: GpuProcess) -> ForeignProcess | None:
        if process.mem_mib is not None and process.mem_mib < self._threshold_mib:
            return None
        user = command = None
        if self._host_pids:
            with suppress(psutil.Error):
                found = psutil.Process(process.pid)
                user, command = found.username(), found.name()
                if self._shared and CONTROL_VARIABLE in found.environ():
                    return None
        return (
            None
            if command in _HARMLESS
            else ForeignProcess(process.pid, user, command, process.mem_mib)
        )

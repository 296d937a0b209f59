"""The CPUs that this process may use, and how they are arranged."""

import os
from pathlib import Path

from mlsched.model.node import CpuSlot

SYSFS = Path("/sys/devices/system")


def _cpu_list(path: Path) -> list[int]:
    """Read the kernel's `0-3,8` notation."""
    try:
        ranges = [part.partition("-") for part in path.read_text().strip().split(",") if part]
    except OSError:
        return []
    return [cpu for low, _, high in ranges for cpu in range(int(low), int(high or low) + 1)]


def read_cpus(allowed: set[int] | None = None, sysfs: Path = SYSFS) -> list[CpuSlot]:
    """In an order that keeps siblings, and then NUMA nodes, together."""
    numa_of = {
        cpu: int(node.name.removeprefix("node"))
        for node in sysfs.glob("node/node[0-9]*")
        for cpu in _cpu_list(node / "cpulist")
    }
    slots = []
    for cpu in allowed or os.sched_getaffinity(0):
        siblings = _cpu_list(sysfs / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        slots.append(CpuSlot(cpu, min(siblings, default=cpu), numa_of.get(cpu, 0)))
    return sorted(slots, key=lambda slot: (slot.numa, slot.core, slot.cpu))

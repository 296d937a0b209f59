"""The CPUs that this process may use, and how they are arranged."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlsched.model.node import CpuSlot

SYSFS = Path("/sys/devices/system")


class Cache(NamedTuple):
    id: int
    ways: int
    mib: float
    #: How many of the machine's CPUs share it.
    cpus: int


def parse_cpu_list(text: str) -> list[int]:
    """Read the kernel's `0-3,8` notation."""
    ranges = [part.partition("-") for part in text.strip().split(",") if part]
    return [cpu for low, _, high in ranges for cpu in range(int(low), int(high or low) + 1)]


def _cpu_list(path: Path) -> list[int]:
    try:
        return parse_cpu_list(path.read_text())
    except OSError:
        return []


def _last_cache(cpu: int, sysfs: Path) -> Cache | None:
    with suppress(OSError, ValueError):
        folders = sysfs.glob(f"cpu/cpu{cpu}/cache/index[0-9]*")
        last = max(folders, key=lambda folder: int((folder / "level").read_text()))
        sharers = _cpu_list(last / "shared_cpu_list") or [cpu]
        number = int((last / "id").read_text()) if (last / "id").exists() else min(sharers)
        ways = int((last / "ways_of_associativity").read_text())
        mib = int((last / "size").read_text().strip().removesuffix("K")) / 1024
        return Cache(number, ways, mib, len(sharers)) if ways and mib else None
    return None


def read_caches(cpus: Iterable[CpuSlot], sysfs: Path = SYSFS) -> dict[int, Cache]:
    """By id, the last-level caches of these CPUs, where the kernel describes them."""
    found = (_last_cache(cpu, sysfs) for cpu in {slot.cache: slot.cpu for slot in cpus}.values())
    return {cache.id: cache for cache in found if cache}


def read_cpus(allowed: set[int] | None = None, sysfs: Path = SYSFS) -> list[CpuSlot]:
    """List the CPUs in an order that keeps siblings, caches and NUMA nodes together."""
    numa_of = {
        cpu: int(node.name.removeprefix("node"))
        for node in sysfs.glob("node/node[0-9]*")
        for cpu in _cpu_list(node / "cpulist")
    }
    slots = []
    for cpu in allowed or os.sched_getaffinity(0):
        siblings = _cpu_list(sysfs / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        cache, core = _last_cache(cpu, sysfs), min(siblings, default=cpu)
        slots.append(CpuSlot(cpu, core, numa_of.get(cpu, 0), cache.id if cache else 0))
    return sorted(slots, key=lambda slot: (slot.numa, slot.cache, slot.core, slot.cpu))

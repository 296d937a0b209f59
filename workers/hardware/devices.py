"""What a node offers: its share of the machine, or the capacity declared for it."""

from collections.abc import Sequence
from itertools import cycle, groupby, islice
from typing import NamedTuple, TypeVar

import psutil
from msgspec.structs import replace

from mlsched.model.node import DECLARED, CpuSlot, GpuSlot

from . import cgroups

T = TypeVar("T")


class Share(NamedTuple):
    """Which of the nodes on one machine this is, counted from 0."""

    position: int = 0
    nodes: int = 1

    def of(self, items: Sequence[T]) -> list[T]:
        size, extra = divmod(len(items), self.nodes)
        start = self.position * size + min(self.position, extra)
        return list(items[start : start + size + (self.position < extra)])


class Devices(NamedTuple):
    cpus: tuple[CpuSlot, ...]
    gpus: tuple[GpuSlot, ...]
    mem_mib: int
    oversubscribed: bool


def divide(
    cpus: list[CpuSlot],
    gpus: list[GpuSlot],
    share: Share,
    declared_cpus: int | None,
    declared_gpus: int | None,
) -> Devices:
    cores = [list(threads) for _, threads in groupby(cpus, key=lambda slot: slot.core)]
    if len(cores) >= share.nodes:
        own_cpus = [thread for core in share.of(cores) for thread in core]
    else:
        own_cpus = share.of(cpus) or [cpus[share.position % len(cpus)]]
    cpu_slots = tuple(islice(cycle(own_cpus), declared_cpus or len(own_cpus)))
    own_gpus = share.of(gpus)
    gpu_count = len(own_gpus) if declared_gpus is None else declared_gpus
    oversubscribed = (
        len(cpu_slots) > len(own_cpus) or share.nodes > len(cpus) or gpu_count > len(own_gpus)
    )
    # A node beyond the number of GPUs borrows one, so the lender is oversubscribed too.
    oversubscribed |= bool(declared_gpus and share.nodes > len(gpus))
    if gpus:
        slots = list(islice(cycle(own_gpus or [gpus[share.position % len(gpus)]]), gpu_count))
        gpu_slots = tuple(replace(gpu, mem_mib=gpu.mem_mib // slots.count(gpu)) for gpu in slots)
    else:
        first = share.position * gpu_count
        gpu_slots = tuple(
            GpuSlot(n, f"declared-{n}", DECLARED) for n in range(first, first + gpu_count)
        )
    total = psutil.virtual_memory().total
    mem_mib = (min(total, cgroups.memory_limit_bytes() or total) >> 20) // share.nodes
    return Devices(cpu_slots, gpu_slots, mem_mib, oversubscribed)

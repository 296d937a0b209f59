"""Which NUMA nodes a task takes memory from: those of its cores, for as long as they have room.

The kernel kills a task whose nodes are full, however much the others have free.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple, Self

from .folder import read_bytes

NODES = "/sys/devices/system/node"
#: The part of the nodes' memory that must be free, or be cache. No job fills it between two polls.
_MARGIN = 0.25


def numbers(path: str) -> set[int]:
    """Read a list such as `0-3,8`."""
    spans = (span.split(b"-") for span in read_bytes(path).replace(b",", b" ").split())
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


class MemoryNodes(NamedTuple):
    local: set[int]
    #: With the nodes that have no cores, which may be a GPU's memory.
    allowed: set[int]

    @classmethod
    def choose(cls, cpus: Collection[int], nodes: set[int], needed_bytes: int) -> Self | None:
        """Return the nodes to confine the task to, or None to leave it all of them."""
        with suppress(OSError):
            cores = {n: numbers(f"{NODES}/node{n}/cpulist") for n in nodes if len(nodes) > 1}
            local = {node for node, own in cores.items() if not own.isdisjoint(cpus)}
            chosen = cls(local, local | {node for node, own in cores.items() if not own})
            if local and chosen.allowed != nodes and not chosen.are_short(needed_bytes):
                return chosen
        return None

    def are_short(self, needed_bytes: int = 0) -> bool:
        total_kib = room_kib = 0
        for node in self.local:
            lines = (
                line.split() for line in read_bytes(f"{NODES}/node{node}/meminfo").splitlines()
            )
            kib = {line[2]: int(line[3]) for line in lines if line}
            total_kib += kib[b"MemTotal:"]
            room_kib += kib[b"MemFree:"] + kib[b"Active(file):"] + kib[b"Inactive(file):"]
        return room_kib - needed_bytes / 1024 < _MARGIN * total_kib

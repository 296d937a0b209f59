"""A node as Slurm describes one."""

from collections.abc import Iterator
from typing import NamedTuple

from mlsched.model.node import MAIN_PARTITION, Node, NodeState
from mlsched.model.overview import Overview
from mlsched.slurm import hostlist

#: Slurm's states in the order of `sinfo`, with their short forms.
STATES = {
    "down": "down",
    "draining": "drng",
    "drained": "drain",
    "mixed": "mix",
    "allocated": "alloc",
    "idle": "idle",
}


class Member(NamedTuple):
    """A node in one of its partitions."""

    node: Node
    partition: str
    now: float

    @property
    def reason(self) -> str | None:
        node = self.node
        is_up = node.state is NodeState.UP
        return node.drained or node.trouble(self.now) if is_up else "Not responding"

    @property
    def state(self) -> str:
        booked = self.node.booked.cpus
        if self.node.state is not NodeState.UP:
            return "down"
        if self.reason:
            return "draining" if booked else "drained"
        return (
            "idle" if not booked else "mixed" if booked < len(self.node.spec.cpus) else "allocated"
        )

    @property
    def cpus(self) -> tuple[int, int, int, int]:
        """How many are allocated, idle, out of use, and there in all."""
        booked, total = self.node.booked.cpus, len(self.node.spec.cpus)
        return (
            (booked, 0, total - booked, total)
            if self.reason
            else (booked, total - booked, 0, total)
        )

    @property
    def gres(self) -> str:
        return f"gpu:{len(self.node.spec.gpus)}" if self.node.spec.gpus else "(null)"

    @property
    def features(self) -> str:
        return ",".join(self.node.spec.features) or "(null)"

    @property
    def load(self) -> str:
        return f"{self.node.reading.cpu_percent * len(self.node.spec.cpus) / 100:.2f}"

    @property
    def free_mem_mib(self) -> int:
        return max(0, self.node.spec.mem_mib - self.node.reading.mem_used_mib)


def members(cluster: Overview) -> Iterator[Member]:
    for name in sorted(cluster.nodes, key=hostlist.natural_order):
        node = cluster.nodes[name]
        yield from (Member(node, each, cluster.now) for each in node.spec.partitions_named)


def partitions(cluster: Overview) -> dict[str, list[Member]]:
    found: dict[str, list[Member]] = {MAIN_PARTITION: []}
    for member in members(cluster):
        found.setdefault(member.partition, []).append(member)
    return found

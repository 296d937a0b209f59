"""Which of a cluster's cores and GPUs are the devices that a plan file names."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from mlsched.model.node import Node, NodeState
from mlsched.model.overview import Overview
from mlsched.scheduling.resources.fit import accepts
from mlsched.serving.packing import Problem, is_called, is_core


def usable_nodes(cluster: Overview, user: str, labels: Mapping[str, str]) -> list[Node]:
    """The nodes that could run a plan's devices. The label `node` applies only to the gateway."""
    return [
        node
        for node in cluster.nodes.values()
        if node.state is NodeState.UP
        and node.drained is None
        and accepts(node.spec, user, cluster.roster)
        and all(node.spec.labels.get(key) == v for key, v in labels.items() if key != "node")
    ]


def beside(node: Node, nodes: Iterable[Node]) -> list[Node]:
    """The nodes on the same machine as `node`, which can reach its loopback address."""
    place = node.spec.machine, node.spec.host
    return [other for other in nodes if (other.spec.machine, other.spec.host) == place]


def devices_on(node: Node, kind: str, only_free: bool = False) -> int:
    """Count a node's devices of a kind. Jobs cannot choose among GPUs, so all must match."""
    spec, booked = node.spec, node.booked
    cores = len(spec.cpus) - only_free * booked.cpus
    if is_core(kind):
        return cores
    is_kind = kind.lower() in ("gpu", "cuda") or all(is_called(g.name, kind) for g in spec.gpus)
    return min(cores, len(spec.gpus) - only_free * booked.gpus) if is_kind else 0


def best_home(problem: Problem, homes: Iterable[Node], nodes: Sequence[Node]) -> Node:
    """The node for a loopback gateway: on the machine with most usable GPUs, and then cores."""

    def merit(home: Node) -> tuple[int, ...]:
        kinds = within(problem, beside(home, nodes)).devices
        counts = (
            sum(k.count or 0 for k in kinds if is_core(k.name) == core) for core in (False, True)
        )
        return *counts, devices_on(home, "cpu", only_free=True)

    return max(homes, key=merit)


def available(kind: str, nodes: Sequence[Node], held: Counter[str] | None = None) -> int:
    """Count all devices but the gateway's core; or with `held`, only the free and the held ones."""
    there = sum(devices_on(node, kind, held is not None) for node in nodes)
    return max(0, there - is_core(kind)) if held is None else there + held[kind]


def within(problem: Problem, nodes: Sequence[Node], held: Counter[str] | None = None) -> Problem:
    devices = []
    for device in problem.devices:
        there = available(device.name, nodes, held)
        devices.append(
            replace(device, count=there if device.count is None else min(there, device.count))
        )
    return replace(problem, devices=tuple(devices))

"""Use vectors: the share of each of a node's resources that is taken."""

from mlsched.scheduling.resources.node_info import NodeInfo

RESOURCES = ("cpu", "memory", "gpu", "network")
Use = tuple[float, float, float, float]


def node_use(node_info: NodeInfo) -> Use:
    """The larger of what is booked and what was measured."""
    spec, reading = node_info.node.spec, node_info.node.reading
    idle_gpus, free_cores = node_info.spare()
    return (
        max(1 - free_cores / len(spec.cpus), reading.cpu_percent / 100),
        max(spec.mem_mib - node_info.free_mem_mib(), reading.mem_used_mib) / max(1, spec.mem_mib),
        1 - idle_gpus / len(spec.gpus) if spec.gpus else 0.0,
        reading.net_percent / 100,
    )


def task_use(node_info: NodeInfo, key: str) -> Use:
    spec, reading, held = node_info.node.spec, node_info.node.reading, node_info.allocations[key]
    usage = reading.tasks.get(key)
    cores = usage.cpu_percent / 100 if usage else len(held.cpu_slots)
    return (
        cores / len(spec.cpus),
        (usage.mem_mib if usage else held.mem_mib) / max(1, spec.mem_mib),
        len(held.gpu_slots) / max(1, len(spec.gpus)),
        reading.task_net_percent.get(key, 0.0) / 100,
    )

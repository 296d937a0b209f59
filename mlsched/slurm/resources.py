"""From Slurm's nodes, tasks and cores to workers that are all of one size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlsched.model.node import NodeSpec
from mlsched.slurm import hostlist, values
from mlsched.slurm.options import Options
from mlsched.spec.graph import MAX_TASKS

_SET_CORES = ("cpus-per-task", "cpus-per-gpu", "mem-per-cpu")


class Resources(NamedTuple):
    nodes: int
    tasks: int
    #: What each node gives. Without a number of cores, the GPUs bring their share of the node's.
    cpus: int | None
    gpus: int
    mem_mib: int | None
    gpus_per_task: int | None

    def fits(self, node: NodeSpec) -> bool:
        has_devices = (self.cpus or 1) <= len(node.cpus) and self.gpus <= len(node.gpus)
        return has_devices and (self.mem_mib or 0) <= node.mem_mib


def gpu_count(options: Options, name: str) -> int | None:
    return values.gpus_of(options, name)[0]


def choose(options: Options, nodes: Sequence[NodeSpec]) -> Resources:
    """Use the fewest nodes that can hold the job. If none can, use the fewest that it allows."""
    listed = len(set(options.get("nodelist", hostlist.expand) or ()))
    tasks, per_node = (options.get(name, values.count) for name in ("ntasks", "ntasks-per-node"))
    low = listed or (math.ceil(tasks / per_node) if tasks and per_node else 1)
    high = low if listed else max(low, tasks or gpu_count(options, "gpus") or 1)
    low, high = options.get("nodes", values.node_range) or (low, high)
    if 0 < listed < low:
        raise options["nodelist"].fail(f"name all {low} nodes, or use --exclude")
    if low > MAX_TASKS:
        raise options["nodes" if "nodes" in options else "ntasks"].fail(f"over {MAX_TASKS} nodes")
    if tasks and per_node and tasks > per_node * high:
        raise options["ntasks"].fail(f"more than {high} times --ntasks-per-node")
    low = max(low, min(high, listed), math.ceil(tasks / per_node) if tasks and per_node else 1)
    for count in range(low, min(high, len(nodes)) + 1):
        if sum(map((found := _on(count, options)).fits, nodes)) >= found.nodes:
            return found
    return _on(low, options)


def _on(nodes: int, options: Options) -> Resources:
    def count(name: str) -> int:
        return options.get(name, values.count) or 0

    gpus_per_task, total_gpus = gpu_count(options, "gpus-per-task"), gpu_count(options, "gpus")
    gpus = gpu_count(options, "gres") or gpu_count(options, "gpus-per-node") or 0
    gpus = gpus or math.ceil((total_gpus or 0) / nodes)
    tasks = count("ntasks")
    if total_gpus and gpus_per_task:
        tasks = tasks or max(1, total_gpus // gpus_per_task)
    tasks = tasks or nodes * (count("ntasks-per-node") or gpus * count("ntasks-per-gpu") or 1)
    if tasks < nodes:
        return _on(tasks, options)
    per_node = math.ceil(tasks / nodes)
    gpus = gpus or per_node * (gpus_per_task or 0)
    if not gpus and count("ntasks-per-gpu"):
        gpus = math.ceil(per_node / count("ntasks-per-gpu"))
    cpus = (1 if "overcommit" in options else per_node) * (count("cpus-per-task") or 1)
    cpus = max(gpus * count("cpus-per-gpu") or cpus, count("mincpus"))
    is_open = gpus and cpus == 1 and not any(name in options for name in _SET_CORES)
    mem = (
        options.get("mem", values.size_mib)
        or cpus * (options.get("mem-per-cpu", values.size_mib) or 0)
        or gpus * (options.get("mem-per-gpu", values.size_mib) or 0)
    )
    return Resources(
        nodes, tasks, None if is_open else cpus, gpus, math.ceil(mem) or None, gpus_per_task
    )

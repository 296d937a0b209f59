"""Gandiva's affinity: keep jobs of one GPU count together, so that freed gaps fit similar jobs."""

from collections import Counter
from collections.abc import Iterable, Mapping

from mlsched.model import ids
from mlsched.model.job import Job
from mlsched.scheduling.placements import pack
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.resources.placing import Placement
from mlsched.scheduling.view import View


def _sizes(node_info: NodeInfo) -> set[int]:
    """How many of the node's GPUs each job on it has."""
    gpus: Counter[str] = Counter()
    for key, held in node_info.allocations.items():
        gpus[ids.split_task_key(key)[0]] += len(held.gpu_slots)
    return set(gpus.values()) - {0}


def _nodes(
    job: Job, task: int, placed: Mapping[int, str], capacity: Capacity
) -> Iterable[NodeInfo]:
    packed, size = pack.nodes(job, task, placed, capacity), job.spec.total_gpus
    if placed or not size:
        return packed

    def affinity(node_info: NodeInfo) -> tuple[bool, int]:
        """A sort key: nodes with jobs of this size, then empty nodes, then the rest."""
        overloaded = bool(node_info.node.reading.contended)
        if node_info.spare()[0] < size:
            return (overloaded, 3)
        sizes = _sizes(node_info)
        return (overloaded, 0 if sizes == {size} else 2 if sizes else 1)

    return sorted(packed, key=affinity)


def same_size(view: View) -> Placement:
    return Placement(_nodes)

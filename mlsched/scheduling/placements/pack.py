"""Fill the fullest node first, which keeps others whole, and put a job on as few as possible.

Idle GPUs count before idle cores, so CPU jobs keep off nodes whose GPUs are free.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from mlsched.model.job import Job
from mlsched.scheduling.resources.capacity import Capacity, Group
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.resources.placing import Placement, groups_with_space
from mlsched.scheduling.view import View


def nodes(job: Job, task: int, placed: Mapping[int, str], capacity: Capacity) -> Iterator[NodeInfo]:
    spec = job.spec
    if task >= spec.workers:
        # Servers go beside their workers, and apart from each other, to share the traffic out.
        servers = Counter(node for other, node in placed.items() if other >= spec.workers)
        for node in sorted(dict.fromkeys(placed.values()), key=servers.__getitem__):
            if node in capacity:
                yield capacity[node]
    elif placed.get(task - 1, "") in capacity:
        yield capacity[placed[task - 1]]
    groups, left = groups_with_space(spec, task, capacity), spec.workers - task

    def tightness(group: Group) -> tuple[bool, bool, int]:
        """A sort key: the smallest node that fits all remaining workers, or else the largest."""
        overloaded, gpus, cores = group
        holds = cores // (spec.cpus or 1)
        if spec.gpus and not spec.gpu_mem_mib:
            holds = min(holds, gpus // spec.gpus)
        return (overloaded, holds < left, holds if holds >= left else -holds)

    yield from capacity.nodes(sorted(groups, key=tightness) if left > 1 else groups)


def pack(view: View) -> Placement:
    return Placement(nodes)

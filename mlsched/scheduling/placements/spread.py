"""Give each task the emptiest node."""

from collections.abc import Iterator, Mapping

from mlsched.model.job import Job
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.resources.placing import Placement, groups_with_space
from mlsched.scheduling.view import View


def _nodes(
    job: Job, task: int, placed: Mapping[int, str], capacity: Capacity
) -> Iterator[NodeInfo]:
    by_gpus = bool(job.spec.gpus_of(task))
    groups = groups_with_space(job.spec, task, capacity)
    return capacity.nodes(sorted(groups, key=lambda g: (g[0], -g[1] if by_gpus else 0, -g[2])))


def spread(view: View) -> Placement:
    return Placement(_nodes)

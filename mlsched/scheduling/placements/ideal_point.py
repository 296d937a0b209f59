"""MLF-H's placement: the node nearest to an ideal one.

The ideal has the lowest use of each resource among the candidates, the most traffic with the
task's peers, and no cost of moving. An overloaded node is no candidate while it has tasks.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from mlsched.model.job import Job
from mlsched.model.spec import JobSpec
from mlsched.scheduling.placements.use import node_use
from mlsched.scheduling.policies.terms import task_weights
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.resources.placing import Placement, groups_with_space
from mlsched.scheduling.view import View

#: The cost of leaving the node where the task last ran, on the scale of the use of a resource.
_MOVE = 0.25


def peer_traffic(spec: JobSpec, task: int, placed: Mapping[int, str]) -> dict[str, float]:
    """The task's traffic with its placed peers, by node. Without a graph, all peers are equal."""
    peers = spec.graph[task].traffic_mb if spec.graph else dict.fromkeys(placed, 1.0)
    traffic: defaultdict[str, float] = defaultdict(float)
    for peer, mb in peers.items():
        if peer in placed:
            traffic[placed[peer]] += mb
    return traffic


def ideal_point(view: View) -> Placement:
    settings = view.settings

    def nodes(
        job: Job, task: int, placed: Mapping[int, str], capacity: Capacity
    ) -> Iterable[NodeInfo]:
        candidates = [
            node_info
            for node_info in capacity.nodes(groups_with_space(job.spec, task, capacity))
            if not (node_info.node.reading.contended and node_info.allocations)
        ]
        if len(candidates) < 2:
            return candidates
        traffic = peer_traffic(job.spec, task, placed)
        most = max(traffic.get(node_info.name, 0.0) for node_info in candidates) or math.inf
        earlier = job.attempts[-1].tasks if job.attempts else []
        home = earlier[task].allocation.node if task < len(earlier) else None
        points = {
            node_info.name: (
                *node_use(node_info),
                -settings.traffic_weight * traffic.get(node_info.name, 0.0) / most,
                0.0 if node_info.name == home else _MOVE,
            )
            for node_info in candidates
        }
        ideal = [min(column) for column in zip(*points.values(), strict=True)]
        return sorted(candidates, key=lambda node_info: math.dist(points[node_info.name], ideal))

    def order(spec: JobSpec) -> list[int]:
        """The tasks by priority, parameter servers first."""
        weights, alpha = task_weights(spec, settings.gamma), settings.alpha
        ranks = [alpha * learning + (1 - alpha) * rest for learning, rest in weights]
        return sorted(range(spec.task_count), key=lambda task: (task < spec.workers, -ranks[task]))

    return Placement(nodes, order)

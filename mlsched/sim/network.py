"""Contention for each node's network link, the one resource that the scheduler does not book."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from mlsched.model.job import Task
from mlsched.model.node import Reading

#: 10 Gbit/s.
LINK_MB_PER_SECOND = 1250.0
#: Above this share of its link a node counts as overloaded, as in MLFS.
OVERLOADED = 0.9


class Network:
    def __init__(self) -> None:
        #: By node and task key: the job, and the share of the link that the task would like.
        self._flows: defaultdict[str, dict[str, tuple[str, float]]] = defaultdict(dict)
        self._changed: dict[str, None] = {}

    def join(self, job: str, tasks: Sequence[Task], mb_per_second: Sequence[float]) -> None:
        for task, rate in zip(tasks, mb_per_second, strict=False):
            if rate:
                self._flows[task.allocation.node][task.key] = (job, rate / LINK_MB_PER_SECOND)
                self._changed[task.allocation.node] = None

    def leave(self, tasks: Sequence[Task]) -> None:
        for task in tasks if self._flows else ():
            if self._flows[task.allocation.node].pop(task.key, None):
                self._changed[task.allocation.node] = None

    def _demand(self, node: str) -> float:
        return sum(share for _, share in self._flows[node].values())

    def slowdown(self, tasks: Sequence[Task]) -> float:
        """The slowdown of a job, which its most contended link decides."""
        nodes = {t.allocation.node for t in tasks if t.key in self._flows[t.allocation.node]}
        return max([1.0, *map(self._demand, nodes)])

    def take_changes(self) -> Iterator[tuple[str, Reading, list[str]]]:
        """Each node whose load has changed, its new reading, and the jobs that use its link."""
        changed, self._changed = self._changed, {}
        for node in changed:
            flows, demand = self._flows[node], self._demand(node)
            jobs = list(dict.fromkeys(job for job, _ in flows.values()))
            reading = Reading(
                net_percent=100 * demand,
                task_net_percent={key: 100 * share for key, (_, share) in flows.items()},
                contended=("network",) if demand > OVERLOADED and len(jobs) > 1 else (),
            )
            yield node, reading, jobs

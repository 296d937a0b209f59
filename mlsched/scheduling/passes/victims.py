"""Finding the running jobs that would give way to a waiting one, the weakest first."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from itertools import islice

from mlsched.model.job import Job
from mlsched.scheduling.passes.order import Order
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.fit import permanent_obstacle
from mlsched.scheduling.view import View

#: Whether a running job yields to a waiting job ahead of it. The third argument is whether the
#: waiting job's reservation is overdue.
GivesWay = Callable[[Job, Job, bool], bool]
#: A bounded pass tries the nodes of this many jobs, found among this many of the lowest-ranked.
_SEEDS, _SEARCHED = 8, 1000
#: The result of a search through more jobs than this is reused for this long: by the passes of one
#: round, but not by the next round, since other jobs' minimum runs end meanwhile.
_LONG_SEARCH, _REUSED_SECONDS = 100, 0.5


def always(running: Job, waiting: Job, overdue: bool) -> bool:
    return True


class Victims:
    """The search for one pass. `gone` are already stopping, and the caller updates `evicted`."""

    def __init__(
        self,
        view: View,
        order: Order,
        gives_way: GivesWay | None,
        gone: set[str],
        evicted: Collection[str],
    ) -> None:
        self._view, self._order, self._gives_way = view, order, gives_way
        self._gone, self._evicted = gone, evicted
        # The running jobs, weakest first and read lazily; their ranks; and their cumulative GPUs.
        self._unseen = order.weakest() if gives_way else iter(())
        if gone:
            self._unseen = (job for job in self._unseen if job.id not in gone)
        self._weakest: list[Job] = []
        self._ranks: list[float] = []
        self._gpus_of_weakest = [0]
        self._known_seeds: dict[object, list[Job]] = {}

    def any_behind(self, job: Job) -> bool:
        if not (self._ranks or self._see_next()):
            return False
        return self._ranks[0] < self._order.rank(job)

    def everywhere(self, job: Job, overdue: bool, lacking_gpus: int) -> list[Job]:
        """All jobs that would give way to `job`; none if they clearly hold too few GPUs."""
        if not (gives_way := self._gives_way):
            return []
        if self._order.within_reach:
            behind = self._order.within_reach(job, lacking_gpus)
        else:
            count = self._count_behind(job)
            behind = self._weakest[:count] if lacking_gpus <= self._gpus_of_weakest[count] else []
        gone, evicted = self._gone, self._evicted
        return [
            o
            for o in behind
            if gives_way(o, job, overdue) and o.id not in evicted and o.id not in gone
        ]

    def borrowers(self, job: Job, overdue: bool, capacity: Capacity) -> list[Job] | None:
        """Who would give way on a suspended job's nodes. None if one that has its GPUs will not."""
        view, rank_of, rank = self._view, self._order.rank, self._order.rank(job)

        def would_go(other: Job) -> bool:
            return bool(
                self._gives_way
                and other.holds_devices
                and rank_of(other) < rank
                and self._gives_way(other, job, overdue)
                and view.may_preempt(other)
            )

        needs = [t.allocation.resumes_as for t in job.attempts[-1].tasks if not t.outcome]
        wanted = {(n.node, s) for n in needs if n and not n.gpu_mem_mib for s in n.gpu_slots}
        others: dict[str, Job] = {}
        for node in dict.fromkeys(need.node for need in needs if need):
            if node not in capacity:
                return None
            for key, other in view.holders(node_info := capacity[node]).items():
                if other and other.id not in self._gone and other.id not in self._evicted:
                    slots = node_info.allocations[key].gpu_slots
                    if any((node, slot) in wanted for slot in slots) and not would_go(other):
                        return None
                    others[other.id] = other
        return sorted(filter(would_go, others.values()), key=rank_of)

    def on_few_nodes(
        self, job: Job, overdue: bool, present: Capacity, future: Callable[[], Capacity]
    ) -> list[Job]:
        """Victims on a few nodes: those of the weakest jobs, where preemption would fit a task."""
        if not ((gives_way := self._gives_way) and self.any_behind(job)):
            return []
        view, spec, rank_of = self._view, job.spec, self._order.rank
        rank, gone = rank_of(job), self._gone.union(self._evicted) if self._evicted else self._gone

        def would_go(other: Job) -> bool:
            could_go = other.spec.preemptible and not other.job_class and other.id not in gone
            return (
                could_go
                and rank_of(other) < rank
                and gives_way(other, job, overdue)
                and view.may_preempt(other)
            )

        found: dict[str, Job] = {}
        tried, unyielding_users, fitting_nodes = set[str](), set[str](), 0
        for seed in self._seeds(job, present):
            if seed.user in unyielding_users or seed.id in gone:
                continue
            if not would_go(seed):
                if not overdue and view.may_preempt(seed):
                    unyielding_users.add(seed.user)  # its owner's next jobs are stronger still
                continue
            for node in {task.allocation.node for task in seed.attempts[-1].tasks} - tried:
                tried.add(node)
                if node not in present or permanent_obstacle(job, node_info := present[node]):
                    continue
                gpus, cores = future()[node].spare()
                going = {k: o for k, o in view.holders(node_info).items() if o and would_go(o)}
                gpus += sum(len(node_info.allocations[key].gpu_slots) for key in going)
                cores += sum(len(node_info.allocations[key].cpu_slots) for key in going)
                if gpus >= spec.gpus and cores >= (spec.cpus or 1):
                    found |= {other.id: other for other in sorted(going.values(), key=rank_of)}
                    fitting_nodes += 1
            if fitting_nodes > spec.task_count:
                break
        return list(found.values())

    def _seeds(self, job: Job, capacity: Capacity) -> list[Job]:
        """The weakest preemptible jobs that hold what `job` needs, and its owner's weakest jobs."""
        spec, view = job.spec, self._view

        def is_of_use(other: Job) -> bool:
            if (spec.gpus and not other.spec.gpus) or not view.may_preempt(other):
                return False
            nodes = (task.allocation.node for task in other.attempts[-1].tasks)
            return not has_constraints or any(
                n in capacity and not permanent_obstacle(job, capacity[n]) for n in nodes
            )

        has_constraints = spec.node_needs or job.storage or not all(capacity.access(job.user))
        count = _SEEDS + spec.task_count
        case = ("seeds", job.job_class if has_constraints else (bool(spec.gpus), count))
        if (known := self._known_seeds.get(case)) is None:
            memo = {} if view.budget.memo is None else view.budget.memo
            found_at, known = memo.get(case, (-math.inf, []))
            if view.now - found_at > _REUSED_SECONDS or not all(map(is_of_use, known)):
                known = list(islice(filter(is_of_use, islice(self._in_order(), _SEARCHED)), count))
                if len(self._weakest) > _LONG_SEARCH:
                    memo[case] = view.now, known
            self._known_seeds[case] = known
        own = islice(view.weakest(job.user), count if self._order.by_user else 0)
        return [*known, *own]

    def _in_order(self) -> Iterator[Job]:
        yield from self._weakest
        while self._see_next():
            yield self._weakest[-1]

    def _see_next(self) -> bool:
        if (other := next(self._unseen, None)) is not None:
            self._weakest.append(other)
            self._gpus_of_weakest.append(self._gpus_of_weakest[-1] + other.spec.total_gpus)
            self._ranks.append(self._order.rank(other))
        return other is not None

    def _count_behind(self, job: Job) -> int:
        """How many running jobs rank below `job`."""
        rank, ranks = self._order.rank(job), self._ranks
        while not (ranks and ranks[-1] >= rank) and self._see_next():
            pass
        return bisect_left(ranks, rank)

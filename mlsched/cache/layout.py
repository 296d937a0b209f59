"""Laying a job out evenly over a chosen number of nodes, within their cache and bandwidth."""

from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from mlsched.cache.needs import Need
from mlsched.model.cache import CacheShare
from mlsched.model.job import Allocation, Job
from mlsched.scheduling.resources.capacity import Capacity
from mlsched.scheduling.resources.fit import fit, permanent_obstacle, tasks_that_fit
from mlsched.scheduling.resources.node_info import NodeInfo
from mlsched.scheduling.resources.placing import Admits, draft_key

SPREADS = (1, 2, 4)
Found = tuple[Allocation, ...] | None


def layouts(job: Job, capacity: Capacity) -> dict[int, list[int]]:
    """The workers on each node, by spread. Spread 1 uses the fewest nodes that hold the job."""
    workers = job.spec.workers
    if workers == 1:
        return {1: [1]}
    held = (
        tasks_that_fit(job.spec, one.node.spec)
        for one in capacity
        if not permanent_obstacle(job, one)
    )
    sizes = sorted(filter(None, held), reverse=True)
    fewest = next((n for n in range(len(sizes) + 1) if sum(sizes[:n]) >= workers), 0)
    found = {}
    for spread in SPREADS:
        if 0 < (count := spread * fewest) <= min(len(sizes), workers):
            left, counts = workers, list[int]()
            for size in reversed(sizes[:count]):
                counts.append(min(size, left // (count - len(counts))))
                left -= counts[-1]
            found[spread] = counts[::-1]
    return found


class TaskLayout:
    """One try at placing a job. Without a `need`, it books neither cache nor bandwidth."""

    def __init__(
        self, job: Job, capacity: Capacity, admits: Admits | None, need: Need | None
    ) -> None:
        self._job, self._capacity, self._admits, self._need = job, capacity, admits, need
        self._booked: list[Allocation] = []

    def place(self, counts: Sequence[int], nodes: Sequence[str], trial: int = 0) -> Found:
        """Book `counts` workers per node on the first nodes that fit. Books all tasks or none."""
        unused, used = list(nodes), list[str]()
        for count in counts:
            if (node := next((name for name in unused if self._add(name, count)), None)) is None:
                return self._give_up()
            unused.remove(node)
            used.append(node)
        for server in range(self._job.spec.servers):
            beside = used[server % len(used) :] + used[: server % len(used)]
            if not any(self._add(name, 1) for name in (*beside, *unused)):
                return self._give_up()
        if self._need:
            self._add_shares(self._need, trial)
        return tuple(self._booked)

    def _give_up(self, keep: int = 0) -> Found:
        while len(self._booked) > keep:
            node = self._booked.pop().node
            self._capacity.release(draft_key(self._job, len(self._booked)), node)
        return None

    def _add(self, node: str, count: int) -> bool:
        before = len(self._booked)
        cores, node_info = count * (self._job.spec.cpus or 1), self._capacity[node]
        if node_info.spare()[1] < cores:
            return False
        allowed = self._allowed(node_info)
        if allowed is not None and len(allowed) < cores:
            return False
        for task in range(before, before + count):
            found = fit(self._job, self._capacity[node], task, allowed)
            if not isinstance(found, Allocation) or (self._admits and not self._admits(found)):
                self._give_up(keep=before)
                return False
            self._capacity.book(draft_key(self._job, task), found)
            self._booked.append(found)
            allowed = allowed and [slot for slot in allowed if slot not in found.cpu_slots]
        return True

    def _own_cores(self, node_info: NodeInfo) -> Counter[int]:
        slots = node_info.node.spec.cpus
        here = (each for each in self._booked if each.node == node_info.name)
        return Counter(slots[slot].cache for each in here for slot in each.cpu_slots)

    def _allowed(self, node_info: NodeInfo) -> list[int] | None:
        """The free cores that the job can take without overbooking their cache. None means all."""
        need, node = self._need, node_info.node.spec
        if need is None or not node.caches:
            return None
        own, free, allowed = self._own_cores(node_info), node_info.free_cpu_slots(), list[int]()
        has_class = not node.partitions or node_info.partitions() < node.partitions
        for domain in node.caches:
            slots = [slot for slot in free if node.cpus[slot].cache == domain.id]
            mine, all_cores = own[domain.id], node.cores_of(domain.id)
            if need.alone and mine + len(slots) < all_cores:
                continue
            spare = node_info.spare_cache(domain)

            def fits(share: CacheShare, spare: CacheShare = spare) -> bool:
                return _within(share, spare) and (has_class or not share.ways)

            while slots and not fits(need.share(domain, mine + len(slots), all_cores)):
                slots.pop()
            allowed += slots
        return allowed

    def _add_shares(self, need: Need, trial: int) -> None:
        seen = set()
        for task, allocation in enumerate(list(self._booked)):
            if allocation.node in seen:
                continue
            seen.add(allocation.node)
            node = (node_info := self._capacity[allocation.node]).node.spec
            own = self._own_cores(node_info)
            shares = tuple(
                need.share(domain, own[domain.id], node.cores_of(domain.id))
                for domain in node.caches
                if own[domain.id]
            )
            held = replace(allocation, caches=shares, trial=trial if shares and not task else 0)
            self._capacity.release(key := draft_key(self._job, task), node.name)
            self._capacity.book(key, held)
            self._booked[task] = held


def _within(share: CacheShare, spare: CacheShare) -> bool:
    return not spare.alone and share.ways <= spare.ways and share.bandwidth <= spare.bandwidth


def ranked(capacity: Capacity, score: Callable[[NodeInfo], float]) -> list[str]:
    """The nodes with a free core, the lowest score first and overloaded ones last."""
    nodes = capacity.nodes(capacity.groups(0, 1))
    ordered = sorted(nodes, key=lambda each: (bool(each.node.reading.contended), score(each)))
    return [each.name for each in ordered]

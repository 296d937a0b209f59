"""The GPUs and cores that a pass may divide among elastic jobs, and dividing them step by step."""

import heapq
from collections.abc import Callable, Iterable

from mlsched.scheduling.elastic.sizes import Size, Sizes
from mlsched.scheduling.resources.capacity import Capacity


class Pool:
    def __init__(self, floor: Capacity, smallest: Iterable[Size]) -> None:
        """`floor` is the capacity that is left with each job at its smallest size."""
        self.gpus, self.cores = floor.idle_gpus, floor.free_cores
        sizes = list(smallest)
        self.all_gpus = max(1, self.gpus + sum(size.gpus for size in sizes))
        self.all_cores = max(1, self.cores + sum(size.cores for size in sizes))

    def allows(self, old: Size, new: Size) -> bool:
        return new.gpus - old.gpus <= self.gpus and new.cores - old.cores <= self.cores

    def move(self, old: Size, new: Size) -> Size:
        self.gpus -= new.gpus - old.gpus
        self.cores -= new.cores - old.cores
        return new

    def share(self, size: Size) -> float:
        """The size's dominant share: of the pool's GPUs or cores, whichever is larger."""
        return max(size.gpus / self.all_gpus, size.cores / self.all_cores)

    def price(self, old: Size, new: Size) -> float:
        """The dominant share that growing from `old` to `new` adds. It is never zero."""
        gpus, cores = new.gpus - old.gpus, new.cores - old.cores
        return max(gpus / self.all_gpus, max(cores, 0.5) / self.all_cores)


#: How much a job deserves to go from one size to a faster one.
Merit = Callable[[Sizes, Size, Size], float]


def share_by_merit(jobs: list[Sizes], pool: Pool, merit: Merit) -> list[Size]:
    """Start each job at its smallest size, and keep taking the step with the highest merit."""
    chosen = [sizes.smallest for sizes in jobs]
    steps: list[tuple[float, int, Size]] = []

    def offer(index: int) -> None:
        sizes, size = jobs[index], chosen[index]
        faster = [o for o in sizes.options if o.rate > size.rate and pool.allows(size, o)]
        if faster:
            heapq.heappush(steps, min((-merit(sizes, size, o), index, o) for o in faster))

    for index in range(len(jobs)):
        offer(index)
    while steps:
        _, index, size = heapq.heappop(steps)
        if pool.allows(chosen[index], size):
            chosen[index] = pool.move(chosen[index], size)
        offer(index)
    for index, sizes in enumerate(jobs):
        # Hardware that nobody else wants is no reason for a restart.
        size, current = chosen[index], sizes.current or chosen[index]
        if sizes.speedup(current) >= sizes.speedup(size) and pool.allows(size, current):
            chosen[index] = pool.move(size, current)
    return chosen

"""The GPUs and cores that a pass may divide among elastic jobs, and dividing them step by step."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from copy import copy

from mlsched.scheduling.elastic.sizes import Size, Sizes
from mlsched.scheduling.resources.capacity import Capacity


class Pool:
    def __init__(self, floor: Capacity, smallest: Iterable[Size]) -> None:
        """`floor` is the capacity that is left with each job at its smallest size."""
        self.gpus, self.cores = floor.idle_gpus, floor.free_cores
        #: The spare GPUs of each type, if there are several.
        self.by_type = dict(floor.idle_by_type) if len(floor.gpu_types) > 1 else {}
        # Not every job gains from a faster card, so in a share it counts for less than its power.
        self._worths = {name: math.sqrt(floor.gpu_types[name].power) for name in self.by_type}
        sizes = list(smallest)
        spare = sum(n * self._worths[name] for name, n in self.by_type.items()) or self.gpus
        self.all_gpus = spare + sum(map(self._worth, sizes)) or 1
        self.all_cores = max(1, self.cores + sum(size.cores for size in sizes))

    def _worth(self, size: Size) -> float:
        return size.gpus * self._worths.get(size.gpu_type, 1)

    def allows(self, old: Size, new: Size) -> bool:
        more = new.gpus - old.gpus * (old.gpu_type == new.gpu_type or not self.by_type)
        spare = self.by_type.get(new.gpu_type, self.gpus)
        return more <= spare and new.cores - old.cores <= self.cores

    def copy(self) -> "Pool":
        other = copy(self)
        other.by_type = self.by_type.copy()
        return other

    def needs(self, size: Size) -> list[int]:
        """The GPUs of each type, and then the cores."""
        gpus = [size.gpus * (name == size.gpu_type) for name in self.by_type] or [size.gpus]
        return [*gpus, size.cores]

    def amounts(self, sizes: Sequence[Size], spare: bool = False) -> list[int]:
        """What these sizes need together, with or without what is spare."""
        rest = [[*(self.by_type.values() or [self.gpus]), self.cores]] * spare
        return [sum(column) for column in zip(*rest, *map(self.needs, sizes), strict=True)]

    def move(self, old: Size, new: Size) -> Size:
        self.gpus -= new.gpus - old.gpus
        self.cores -= new.cores - old.cores
        for size, sign in ((old, 1), (new, -1)) if self.by_type else ():
            if size.gpus:
                self.by_type[size.gpu_type] += sign * size.gpus
        return new

    def share(self, size: Size) -> float:
        """The size's dominant share: of the pool's GPUs or cores, whichever is larger."""
        return max(self._worth(size) / self.all_gpus, size.cores / self.all_cores)

    def price(self, old: Size, new: Size) -> float:
        """The dominant share that growing from `old` to `new` adds. It is never zero."""
        gpus, cores = self._worth(new) - self._worth(old), new.cores - old.cores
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

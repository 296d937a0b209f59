"""The GPUs and cores that a round may share out among elastic jobs."""

from collections.abc import Iterable

from mlsched.core.room import Room
from mlsched.policies.elastic.sizes import Size


class Budget:
    def __init__(self, floor: Room, smallest: Iterable[Size]) -> None:
        """`floor` is the room that is left with each job at its smallest."""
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
        """Of the resource of which it takes the most."""
        return max(size.gpus / self.all_gpus, size.cores / self.all_cores)

    def price(self, old: Size, new: Size) -> float:
        """The same for what a step adds, and never nothing."""
        gpus, cores = new.gpus - old.gpus, new.cores - old.cores
        return max(gpus / self.all_gpus, max(cores, 0.5) / self.all_cores)

"""Sharing hardware out step by step, as DRF, Tetris and Optimus do."""

import heapq
from collections.abc import Callable

from mlsched.policies.elastic.budget import Budget
from mlsched.policies.elastic.sizes import Size, Sizes

#: How much a job deserves to go from one size to a faster one.
Merit = Callable[[Sizes, Size, Size], float]


def share_by_merit(jobs: list[Sizes], budget: Budget, merit: Merit) -> list[Size]:
    """All start at their smallest. None grows past its peak speed, or holds up those who fit."""
    chosen = [sizes.smallest for sizes in jobs]
    steps: list[tuple[float, int, Size]] = []

    def offer(index: int) -> None:
        sizes, size = jobs[index], chosen[index]
        faster = [o for o in sizes.options if o.rate > size.rate and budget.allows(size, o)]
        if faster:
            heapq.heappush(steps, min((-merit(sizes, size, o), index, o) for o in faster))

    for index in range(len(jobs)):
        offer(index)
    while steps:
        _, index, size = heapq.heappop(steps)
        if budget.allows(chosen[index], size):
            chosen[index] = budget.move(chosen[index], size)
        offer(index)
    for index, sizes in enumerate(jobs):
        # Hardware that nobody else wants is no reason for a restart.
        size, current = chosen[index], sizes.current or chosen[index]
        if sizes.speedup(current) >= sizes.speedup(size) and budget.allows(size, current):
            chosen[index] = budget.move(size, current)
    return chosen

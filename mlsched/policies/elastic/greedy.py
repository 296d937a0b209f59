"""Sharing hardware out step by step, as DRF, Tetris and Optimus do."""

import heapq
from collections.abc import Callable

from mlsched.policies.elastic.sizes import Size, Sizes

#: How much a job deserves to go from one size to a larger one.
Merit = Callable[[Sizes, Size, Size], float]


def share_by_merit(jobs: list[Sizes], capacity: int, merit: Merit) -> list[Size]:
    """All start at their smallest. None grows past its peak speed, or holds up those who fit."""
    chosen = [sizes.smallest for sizes in jobs]
    spare = capacity - sum(size.units for size in chosen)
    steps: list[tuple[float, int, Size]] = []

    def offer(index: int) -> None:
        sizes, size = jobs[index], chosen[index]
        larger = [o for o in sizes.options if o.rate > size.rate and o.units - size.units <= spare]
        if larger:
            best = max(larger, key=lambda option: merit(sizes, size, option))
            heapq.heappush(steps, (-merit(sizes, size, best), index, best))

    for index in range(len(jobs)):
        offer(index)
    while steps:
        _, index, size = heapq.heappop(steps)
        if (extra := size.units - chosen[index].units) <= spare:
            chosen[index], spare = size, spare - extra
        offer(index)
    for index, sizes in enumerate(jobs):
        # Hardware that nobody else wants is no reason for a restart.
        current = sizes.current or chosen[index]
        extra = current.units - chosen[index].units
        if sizes.speedup(current) >= sizes.speedup(chosen[index]) and extra <= spare:
            chosen[index], spare = current, spare - extra
    return chosen

"""How long something takes, by the size of the work."""

from bisect import bisect_left
from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    #: In ascending order.
    sizes: tuple[int, ...]
    seconds: tuple[float, ...]

    def at(self, size: float) -> float:
        """Interpolate between the measured sizes, and scale in proportion beyond the last."""
        sizes, seconds = self.sizes, self.seconds
        above = bisect_left(sizes, size)
        if above == 0:
            return seconds[0]
        if above == len(sizes):
            return seconds[-1] * size / sizes[-1]
        share = (size - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return seconds[above - 1] + share * (seconds[above] - seconds[above - 1])


def doublings(largest: int) -> list[int]:
    """1, 2, 4 and so on, ending with `largest`."""
    return [*(2**power for power in range((largest - 1).bit_length())), largest]

"""Reading between measurements."""

from bisect import bisect_left
from collections.abc import Callable, Sequence


def between(
    knots: Sequence[float], at: float, value: Callable[[int], Sequence[float]]
) -> list[float]:
    """Linear between the two sorted knots around `at`, and level beyond the ends.

    `value` gives the figures at the knot with that index.
    """
    above = min(bisect_left(knots, at), len(knots) - 1)
    if above == 0 or knots[above] <= at:
        return list(value(above))
    share = (at - knots[above - 1]) / (knots[above] - knots[above - 1])
    pairs = zip(value(above - 1), value(above), strict=True)
    return [low + share * (high - low) for low, high in pairs]

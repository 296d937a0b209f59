"""The three phases of a loss in MLFS: a quick drop, fluctuation, and overfitting.

MLFS moves on at single reports. Real curves are too noisy for that, so here each change must hold
for the mean or the whole of a window.
"""

from enum import StrEnum
from itertools import accumulate

from mlsched.scheduling.predict import curves

#: An improvement counts if it exceeds this share of the best value, or for a loss that tends to
#: zero, this share of its whole fall.
TOLERANCE_OF_VALUE = 0.01
TOLERANCE_OF_FALL = 0.0002
#: Overfitting is at least so many reports in a row that are all worse than an earlier level.
_WORSE_IN_A_ROW = 8
#: A curve that never moved may be warming up, so it gets this many reports.
_WARM_UP_POINTS = 50


class Phase(StrEnum):
    DROP = "quick drop"
    FLUCTUATION = "fluctuation"
    OVERFITTING = "overfitting"


def tolerance(points: list[float]) -> float:
    best = min(points)
    return max(TOLERANCE_OF_VALUE * abs(best), TOLERANCE_OF_FALL * (points[0] - best))


def smoothed(points: list[float], width: int) -> list[float]:
    sums = [0.0, *accumulate(points)]
    return [(late - early) / width for early, late in zip(sums, sums[width:], strict=False)]


def phase(points: list[float]) -> Phase:
    """The phase of a curve on which lower is better."""
    count = len(points)
    if count < 4:
        return Phase.DROP
    least, width = tolerance(points), max(2, count // 6)
    smooth, noise = smoothed(points, width), curves.noise(points[count // 3 :])
    fall = max(points[0] - 3 * noise, smooth[0]) - min(smooth)
    error = noise / width**0.5
    has_fallen = fall > max(2 * least, 8 * error)
    if not has_fallen and count < _WARM_UP_POINTS:
        return Phase.DROP
    run = max(_WORSE_IN_A_ROW, width)
    past_its_best = points.index(min(points)) < 2 * count / 3
    margin = max(least, 0 if has_fallen else 6 * error)
    if (
        count >= 2 * run
        and past_its_best
        and min(points[-run:]) > min(smoothed(points, run)) + margin
    ):
        return Phase.OVERFITTING
    if not has_fallen:
        still = error <= least / 40 and fall <= max(3 * error, least / 200)
        return Phase.FLUCTUATION if still else Phase.DROP
    latest_fall = smooth[max(0, len(smooth) - 1 - width)] - smooth[-1]
    return Phase.DROP if latest_fall > max(2 * least, 3 * error) else Phase.FLUCTUATION

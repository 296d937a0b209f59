"""Building a curve from reports, and measuring how much the job is still learning.

MLFS uses the last iteration's loss reduction over the sum of all reductions. Here the history is
always cut into four equal windows, which play the part of iterations. So the result depends neither
on the scale of the loss nor on how often it is reported, and single reports barely move it.
"""

import math
from collections.abc import Sequence
from typing import Literal

from mlsched.model.progress import Curve, Progress

WINDOWS = 4
MIN_POINTS = 8
#: A fall of less than this share of the loss is too small to serve as the yardstick.
_SMALLEST_TOTAL = 0.05
#: The fall so far is measured from the mean of the first of this many parts of the history.
_HEAD_PARTS = 32
MAX_POINTS = 128
#: Larger values count as not finite, since sums of them could overflow.
_LARGEST = 1e100
#: Each rank may report the NaN of one step. More repeats than this mean that the step is stuck.
_MOST_RANKS = 1024


# Every command loads this module, and `statistics` would add a twentieth to its time.
def mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def median(ordered: Sequence[float]) -> float:
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def pace(progress: Progress, mode: str) -> float | None:
    """1 for a loss that falls as fast as ever, 0 for a flat or rising one, None if unknown."""
    curve = progress.training
    if len(curve.points) < MIN_POINTS:
        curve = progress.validation
    if len(curve.points) < MIN_POINTS:
        return None
    points = as_loss(curve, mode)
    width = len(points) // WINDOWS
    first = mean(points[: max(1, len(points) // _HEAD_PARTS)])
    before, latest = mean(points[-2 * width : -width]), mean(points[-width:])
    error = noise(points[-max(2 * width, 5) :]) * math.sqrt(2 / width)
    total = max(first - latest, _SMALLEST_TOTAL * abs(first))
    full_pace = total / (len(points) / width - 0.5)
    if error > full_pace / 4:
        return None  # too noisy to tell a flat loss from a falling one
    return min(1.0, max(0.0, before - latest - error) / full_pace) if full_pace else 0.0


def note(curve: Curve, value: float | Literal["nan"], mode: str, step: float | None = None) -> bool:
    """Keep a value as the latest, and perhaps the best. False if it is not finite."""
    is_same_step, curve.step = step is not None and step == curve.step, step
    if isinstance(value, str) or not abs(value) < _LARGEST:
        curve.repeats = curve.repeats + 1 if is_same_step and curve.non_finite_run else 0
        curve.non_finite_run += not 0 < curve.repeats < _MOST_RANKS
        return False
    curve.non_finite_run = curve.repeats = 0
    curve.last = value
    better = min if mode == "min" else max
    curve.best = value if curve.best is None else better(curve.best, value)
    return True


def add(curve: Curve, value: float | Literal["nan"], mode: str, step: float | None = None) -> None:
    if not note(curve, value, mode, step) or isinstance(value, str):
        return
    if not curve.points:
        curve.first_step = step
    curve.pending_sum += value
    curve.pending_count += 1
    if curve.pending_count < curve.stride:
        return
    curve.points.append(curve.pending_sum / curve.stride)
    curve.pending_sum, curve.pending_count, curve.chances = 0.0, 0, []
    if len(points := curve.points) == MAX_POINTS:
        curve.points = [(a + b) / 2 for a, b in zip(points[::2], points[1::2], strict=True)]
        curve.stride *= 2


def as_loss(curve: Curve, mode: str) -> list[float]:
    """The curve's points, negated if necessary so that lower is better."""
    return curve.points if mode == "min" else [-point for point in curve.points]


def noise(points: list[float]) -> float:
    """The standard deviation of a point around the trend, robust to spikes and to bends."""
    jerks = [
        abs(points[i] - 3 * points[i + 1] + 3 * points[i + 2] - points[i + 3])
        for i in range(len(points) - 3)
    ]
    # For Gaussian noise a third difference has 20 times the variance, and a median size of
    # 0.6745 of its own deviation.
    return median(sorted(jerks)) / (0.6745 * math.sqrt(20)) if jerks else 0.0

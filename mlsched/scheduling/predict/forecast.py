"""Where a loss curve is heading: an ensemble of parametric curves, after Domhan et al. (2015).

Each member is `a + b x shape(t)` with a falling shape, so it has a fit in closed form. The shapes
are power laws, logarithms, stretched exponentials (Weibull) and Hill curves, each at several rates.
Members count by how well they fit, and their disagreement is part of the stated doubt.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from operator import mul
from typing import NamedTuple

from mlsched.model.job import Job

MIN_POINTS = 5
#: The start of a curve says little about its end, and would dominate the fit.
_SKIPPED = 0.2
#: Neighbouring points are not independent. So many count as one in the members' likelihoods.
_CORRELATED = 3

#: Functions of the time, where 1 is now.
_Shape = Callable[[float], float]


def _power(exponent: float) -> _Shape:
    return lambda t: float(t**-exponent)


def _weibull(scale: float, exponent: float) -> _Shape:
    return lambda t: math.exp(-((t / scale) ** exponent))


def _hill(scale: float, exponent: float) -> _Shape:
    return lambda t: 1 / (1 + float((t / scale) ** exponent))


_SHAPES: list[_Shape] = [
    *map(_power, (0.25, 0.5, 1, 2, 3)),
    lambda t: -math.log(t),
    lambda t: 1 / math.log(1 + 20 * t),
    *(_weibull(scale, 1) for scale in (0.08, 0.13, 0.2, 0.28, 0.38, 0.5, 0.7, 1, 1.7, 5)),
    *(_weibull(scale, 2) for scale in (0.3, 0.5, 0.8)),
    *(_hill(scale, 3) for scale in (0.3, 0.6, 1.2)),
]


class Forecast(NamedTuple):
    #: The trend at the horizon, and the standard deviation of that estimate.
    value: float
    doubt: float
    #: How far the trend falls from now to then.
    fall: float


@lru_cache(maxsize=128)
def _design(count: int) -> list[tuple[list[float], float, float]]:
    """For each shape: its values less their mean, that mean, and their sum of squares."""
    rows = []
    for shape in _SHAPES:
        values = [shape((index + 1) / count) for index in range(int(_SKIPPED * count), count)]
        mean = sum(values) / len(values)
        centred = [value - mean for value in values]
        rows.append((centred, mean, sum(map(mul, centred, centred))))
    return rows


def forecast(points: list[float], horizon: float) -> Forecast:
    """`points` has at least MIN_POINTS, lower is better, and `horizon` counts points."""
    used = points[int(_SKIPPED * len(points)) :]
    count, level = len(used), sum(used) / len(used)
    centred = [point - level for point in used]
    total = sum(map(mul, centred, centred))
    if total < 1e-200:
        return Forecast(level, 0.0, 0.0)
    end = min(1e6, max(1.0, horizon / len(points)))
    members = []
    for shape, (values, mean, squares) in zip(_SHAPES, _design(len(points)), strict=True):
        slope = max(0.0, sum(map(mul, values, centred)) / squares)
        residual = max(total - slope * slope * squares, 1e-12 * total)
        reach = shape(end) - mean
        variance = residual / (count - 2) * (1 / count + reach * reach / squares)
        members.append((residual, level + slope * reach, variance, slope * (values[-1] - reach)))
    least = min(members)[0]
    weights = [(least / member[0]) ** (count / 2 / _CORRELATED) for member in members]

    def mixed(numbers: list[float]) -> float:
        return float(sum(map(mul, weights, numbers)) / sum(weights))

    value = mixed([member[1] for member in members])
    spread = math.sqrt(mixed([member[2] + (member[1] - value) ** 2 for member in members]))
    fall = mixed([member[3] for member in members])
    # On real curves the members' own spread is too narrow, as none has quite the true shape.
    return Forecast(value, math.hypot(2 * spread, fall / 2), fall)


def full_length(job: Job, points: int) -> float | None:
    """How many points a curve of `points` will have at the job's end, if that is known."""
    step = job.progress.step
    if job.spec.steps and step and 0 < step <= job.spec.steps:
        return points * job.spec.steps / step
    return None

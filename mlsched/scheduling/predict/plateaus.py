"""Plain facts about a run's shape, for the cases that the forecast alone does not settle."""

from collections.abc import Sequence

from mlsched.model.progress import Trace
from mlsched.scheduling.predict import curves
from mlsched.scheduling.predict.traces import Run, Series

#: A gain of up to this share counts as none.
TOLERANCE = 0.01
#: A drop of the rate helps by calming the noise. Below this share of the value there is none.
_CALM = 0.0003
_FEWEST_POINTS = 20


def _least(run: Run) -> float:
    return TOLERANCE * run.scale


def _noise(run: Run) -> float:
    return curves.noise(run.points[len(run.points) // 2 :])


def has_learnt(run: Run) -> bool:
    return run.points[0] - min(run.points) > max(2 * _least(run), 5 * _noise(run))


def is_calm(run: Run) -> bool:
    return _noise(run) < _CALM * run.scale


def falls_steadily(run: Run) -> bool:
    series = Series(run.points)
    return series.mean(0.7, 0.8) - series.mean(0.9, 1) > max(_least(run) / 4, 10 * _noise(run))


def is_worse_by(run: Run, share: float) -> bool:
    """Whether all of the latest quarter is clearly worse than the best."""
    latest = run.points[-max(3, len(run.points) // 4) :]
    return min(latest) - min(run.points) > share * run.scale + 3 * curves.noise(run.points)


def has_lasted(run: Run, share: float | None) -> bool:
    """Whether a plateau has lasted so long that no schedule is likely to end it.

    That is three quarters of a run with no known end. If it has one, and `share` of it is done, the
    plateau must have begun so early that the total is only a generous cap.
    """
    later = run.points[len(run.points) // 4 :]
    # At the level of chance, a curve can seem to have learnt by luck alone.
    is_clear_of_start = run.points[0] - max(later) > 2 * (max(later) - min(later))
    if share is not None and (share >= 0.25 or not is_clear_of_start):
        return False
    series, start = Series(run.points), 0.25 if share is None else 0.05
    windows = ((1.6 * start, 0.7), (0.7, 1), (0.9, 1))
    trend = series.mean(start, 1.6 * start) - min(series.mean(*window) for window in windows)
    record = series.best(start) - series.best(1)
    return trend <= _least(run) and record <= max(_least(run), 4 * _noise(run)) and has_learnt(run)


def later_gains(run: Run, earlier: Sequence[Trace], alike: float) -> list[float]:
    """What earlier runs gained from this stage on, of those whose best was then this close."""
    places = ((trace.points, run.place_in(trace)) for trace in earlier)
    bests = ((Series(list(points)).best(at), min(points)) for points, at in places if at < 1)
    near = ((then, end) for then, end in bests if abs(then - min(run.points)) <= alike * run.scale)
    return [(then - end) / run.scale for then, end in near]


def is_final(run: Run, earlier: Sequence[Trace]) -> bool:
    """Whether it has learnt and then stood quite still, or on a plateau that has lasted.

    The forecast always allows for a later leap, so it would let such a run go on for ever.
    """
    if len(run.points) < _FEWEST_POINTS:
        return False
    half = run.points[len(run.points) // 2 :]
    halves_left = max(1, 2 / run.share - 2) if run.share else 4
    is_still = (max(half) - min(half)) * halves_left <= _least(run) / 4 and is_calm(run)
    if not ((is_still and has_learnt(run)) or has_lasted(run, run.share)):
        return False
    return max(later_gains(run, earlier, alike=0.5), default=0) <= TOLERANCE

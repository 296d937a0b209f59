"""The stop rules. They apply only to jobs that chose one."""

import math
from itertools import pairwise
from statistics import fmean
from typing import TypeGuard

from mlsched.model.events import Sample
from mlsched.model.family import Family
from mlsched.model.job import Job, Reason
from mlsched.model.progress import Curve, Doubt, Progress
from mlsched.model.spec import JobSpec
from mlsched.scheduling.predict import curves, doubts, jumps, phases
from mlsched.scheduling.predict.forecast import MIN_POINTS, forecast, full_length
from mlsched.scheduling.predict.phases import Phase
from mlsched.scheduling.predict.remaining import total_steps

NON_FINITE_LIMIT = 5
#: No verdict rests on fewer reports, unless the job has declared its steps.
MIN_POINTS_OPEN_ENDED = 20
#: A curve has stalled if this much of it, at its end, is no better than what came before.
STALLED_SHARE = 0.6
#: A target is out of reach if it is further off than this many times the headroom and its doubt.
CONFIDENCE = 3.0
_NOISE_POINTS = 20


def verdict(rule: str, job: Job, samples: list[Sample], family: Family) -> Reason | None:
    """Why the rule stops the job after these absorbed samples, or None if it does not."""
    spec, progress = job.spec, job.progress
    if rule == "never" or progress.doubt in (Doubt.LR_SEARCH, Doubt.SEVERAL_RUNS):
        return None
    if (broken := progress.broken) and broken.non_finite_run >= NON_FINITE_LIMIT:
        return Reason.DIVERGED
    if (step := progress.step or 0) < spec.min_steps or rule == "halving" or doubts.doubt(job):
        return None
    curve = progress.decisive
    if rule == "target":
        eligible = (
            sample.validation if curve is progress.validation else sample.training
            for sample in samples
            if sample.step >= spec.min_steps
            and sample.context.segment == progress.segment
            and (curve is progress.training or sample.context.is_test == curve.is_test)
        )
        if meets_target(spec, progress, [v for v in eligible if _was_taken(v, curve, spec.mode)]):
            return Reason.TARGET
    # A curve that flattened and then turned to NaN has not converged, and one at its last step
    # has nothing left to save.
    if broken or step < jumps.earliest_stop_step(job, family) or step == total_steps(job):
        return None
    points = curves.as_loss(curve, spec.mode)
    length = full_length(job, len(points))
    if len(points) < (MIN_POINTS if length else MIN_POINTS_OPEN_ENDED):
        return None
    if not length and (total := progress.total_steps) and step > 0:
        # A total that was read may be that of one epoch, so it never brings the horizon nearer.
        length = len(points) * total / step if total > 2 * step else None
    if rule == "converged":
        return Reason.CONVERGED if converged(points, length) else None
    target = (spec.target or 0.0) * (1 if spec.mode == "min" else -1)
    return Reason.TARGET_UNREACHABLE if out_of_reach(points, length, target) else None


def _was_taken(value: object, curve: Curve, mode: str) -> TypeGuard[float]:
    """Whether the curve accepted this value. A placeholder shows by beating the curve's best."""
    if not isinstance(value, float | int) or curve.best is None or str(value) == curve.placeholder:
        return False
    return value >= curve.best if mode == "min" else value <= curve.best


def meets_target(spec: JobSpec, progress: Progress, values: list[float]) -> bool:
    """Whether a value meets the target. A training value must clear it by its noise."""
    if spec.target is None or not values:
        return False
    sign, curve = 1 if spec.mode == "min" else -1, progress.decisive
    best = min(sign * value for value in values)
    if curve is progress.training and best <= sign * spec.target:
        recent = curves.as_loss(curve, spec.mode)[-_NOISE_POINTS:]
        margin = 2 * curves.noise(recent) * math.sqrt(curve.stride)
        best = min(best + margin, fmean(recent[-5:] or [best]))
    return best <= sign * spec.target


def converged(points: list[float], length: float | None) -> bool:
    """Whether a loss curve, which will have `length` points, is about as good as it will get."""
    if (phase := phases.phase(points)) is not Phase.FLUCTUATION:
        return phase is Phase.OVERFITTING
    least, length = phases.tolerance(points), length or 2 * len(points)
    if _has_stalled(points, least):
        return True
    gain = _gain_at_past_rate(points, length)
    return gain < least and gain + forecast(points, length).fall / 2 < least


def out_of_reach(points: list[float], length: float | None, target: float) -> bool:
    """Whether the loss will miss the target. With no known end, only a converged curve can."""
    if len(points) < MIN_POINTS_OPEN_ENDED / 2 or (gap := min(points) - target) <= 0:
        return False
    if length is None or length > 4 * len(points):
        if not converged(points, length):
            return False
        length = length or 16 * len(points)
    gain = _gain_at_past_rate(points, length) + 3 * _scatter(points) + phases.tolerance(points)
    if gap < CONFIDENCE * gain or (phases.phase(points) is Phase.DROP and not _fell(points)):
        return False
    ahead = forecast(points, length)
    return gap > CONFIDENCE * gain + ahead.fall + CONFIDENCE * ahead.doubt


def _fell(points: list[float]) -> bool:
    return points[0] - min(points) > max(10 * phases.tolerance(points), 10 * _scatter(points))


def _scatter(points: list[float]) -> float:
    """The noise of the latest third. Unlike `curves.noise` it counts spikes, which set bests."""
    recent = points[-max(5, len(points) // 3 + 1) :]
    return math.sqrt(fmean((b - a) ** 2 for a, b in pairwise(recent)) / 2)


def _gain_at_past_rate(points: list[float], length: float) -> float:
    """What the best value gains if each doubling of the run brings what the last one did.

    Noise adds to that, since a longer run has more chances of a lucky report.
    """
    scatter, doublings = _scatter(points), math.log2(length / len(points))
    last_doubling = min(points[: len(points) // 2]) - min(points)
    luck = min(phases.tolerance(points) / 2, 3 * scatter)
    return (last_doubling + luck) * doublings + scatter / 5


def _has_stalled(points: list[float], least: float) -> bool:
    """Whether the curve's means have stalled. It suits reports noisier than the tolerance."""
    if len(points) < MIN_POINTS_OPEN_ENDED:
        return False
    tail = int(STALLED_SHARE * len(points))
    smooth = phases.smoothed(points, len(points) // 6)
    # Noise can hide a slow descent from the lowest means, but less so from longer ones.
    drift = fmean(points[-tail : -tail // 2]) - fmean(points[-tail // 2 :])
    return min(smooth[:-tail]) - min(smooth[-tail:]) <= least / 2 and drift <= least

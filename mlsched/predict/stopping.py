"""The stop rules. They apply only to jobs that chose one."""

import math
from statistics import fmean

from mlsched.model.events import Sample
from mlsched.model.family import Family
from mlsched.model.job import Job, Progress, Reason
from mlsched.model.spec import JobSpec
from mlsched.predict import curves

NON_FINITE_LIMIT = 5
MIN_POINTS = 20
#: A curve that never moved may be warming up, so it gets this many reports.
MIN_POINTS_UNMOVED = 50
#: An improvement counts if it exceeds this share of the best value, or of the fall so far.
TOLERANCE_OF_VALUE = 0.005
TOLERANCE_OF_FALL = 0.001
_NOISE_POINTS = 20


def verdict(rule: str, job: Job, samples: list[Sample], family: Family) -> Reason | None:
    """Whether the rule applies, now that these reports have been absorbed."""
    spec, progress = job.spec, job.progress
    if rule == "never":
        return None
    if (
        max(progress.training.non_finite_run, progress.validation.non_finite_run)
        >= NON_FINITE_LIMIT
    ):
        return Reason.DIVERGED
    if (progress.step or 0) < spec.min_steps:
        return None
    curve = progress.decisive
    if rule == "target":
        on_validation = curve is progress.validation
        values = (
            s.validation if on_validation else s.training
            for s in samples
            if s.step >= spec.min_steps
        )
        reached = meets_target(spec, progress, [v for v in values if isinstance(v, float | int)])
        return Reason.TARGET if reached else None
    # A curve that flattened and then turned to NaN has not converged.
    settled = not curve.non_finite_run and converged(curves.as_loss(curve, spec.mode))
    return Reason.CONVERGED if settled else None


def meets_target(spec: JobSpec, progress: Progress, values: list[float]) -> bool:
    """One lucky batch is not enough: a training value must clear the target by its noise."""
    if spec.target is None or not values:
        return False
    sign, curve = 1 if spec.mode == "min" else -1, progress.decisive
    best = min(sign * value for value in values)
    if curve is progress.training and best <= sign * spec.target:
        recent = curves.as_loss(curve, spec.mode)[-_NOISE_POINTS:]
        margin = 2 * curves.noise(recent) * math.sqrt(curve.stride)
        best = min(best + margin, fmean(recent[-5:] or [best]))
    return best <= sign * spec.target


def converged(points: list[float]) -> bool:
    """Whether the latest third of a loss curve has failed to improve on the rest."""
    if len(points) < MIN_POINTS:
        return False
    patience = len(points) // 3
    width = max(2, patience // 2)
    smooth = [fmean(points[end - width : end]) for end in range(width, len(points) + 1)]
    best_before, best_since = min(smooth[:-patience]), min(smooth[-patience:])
    fall = smooth[0] - min(best_before, best_since)
    tolerance = max(TOLERANCE_OF_VALUE * abs(best_before), TOLERANCE_OF_FALL * fall)
    error = curves.noise(points[-2 * patience :]) / math.sqrt(width)
    if best_before - best_since > tolerance:
        return False
    if fall > max(25 * error, 10 * tolerance):
        # Noise can hide a slow descent from the test above, but less so from longer means.
        drift = fmean(points[-2 * patience : -patience]) - fmean(points[-patience:])
        return drift <= max(2 * tolerance, error)
    overfitting = smooth[-1] - best_before > max(6 * error, tolerance)
    still = error <= tolerance / 20 and fall <= max(3 * error, tolerance / 100)
    return len(points) >= MIN_POINTS_UNMOVED and (still or overfitting)

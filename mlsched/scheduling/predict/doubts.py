"""Detecting placeholder values, and curves on which no stop rule may act."""

from typing import Literal

from mlsched.model import metrics
from mlsched.model.job import Job
from mlsched.model.progress import Curve, Doubt, Progress
from mlsched.model.spec import JobSpec
from mlsched.scheduling.predict import curves

_BLANKS = (0, -1)
#: What a script sets a validation loss to before it has one.
_HUGE = {10.0**power - less for power in range(3, 13) for less in (0, 1)}
#: A loss that is this small may round to zero.
_ROUNDING = 0.011
_SENTENCES = {
    Doubt.SEVERAL_RUNS: "it trains several times, as in folds, and a stop would end them all",
    Doubt.LR_SEARCH: "it is searching for a learning rate",
    Doubt.SEVERAL_SERIES: "it prints several series as {metric}; choose one with --metric-regex",
    Doubt.PLACEHOLDER: "its latest {metric} looks like a placeholder, not a measurement",
    Doubt.DIRECTION: "its {metric} has only got worse, so --mode {mode} may be wrong",
}


def is_placeholder(
    curve: Curve, value: float | Literal["nan"], spec: JobSpec, progress: Progress
) -> bool:
    """Whether `value` is a filler, such as the 0, -1 or NaN with which a series opens."""
    is_validation, is_loss = curve is progress.validation, metrics.is_loss(spec.metric)
    if curve.last is None and curve.placeholder is None and not curve.non_finite_run:
        if isinstance(value, str):
            training = progress.loss or progress.training
            opens = is_validation and training.last is not None and not training.non_finite_run
        else:
            is_blank = value in _BLANKS and (is_validation or spec.mode == "min")
            opens = is_blank or (is_validation and value in _HUGE)
        curve.placeholder = (
            str(value if isinstance(value, str) else float(value)) if opens else None
        )
    if curve.placeholder == str(value if isinstance(value, str) else float(value)):
        # A score of 0 is real until the series has shown that it has better to give.
        return not (value == 0 and spec.mode == "max" and not curve.best)
    if isinstance(value, str) or not (is_loss and value in _BLANKS and curve.last is not None):
        return False
    last_fall = curve.points[-2] - curve.points[-1] if len(curve.points) > 1 else 0.0
    is_plausible = abs(curve.last - value) <= max(_ROUNDING, last_fall * 1.01)
    return not is_plausible


def doubt(job: Job) -> Doubt | None:
    progress = job.progress
    curve, validation = progress.decisive, progress.validation
    if progress.doubt:
        return progress.doubt
    # Between two real values a known placeholder is only a gap.
    if any(
        c.is_suspect and not (c.placeholder and c.last) for c in (progress.training, validation)
    ):
        return Doubt.PLACEHOLDER
    if not metrics.is_loss(job.spec.metric) and _only_worsens(curves.as_loss(curve, job.spec.mode)):
        return Doubt.DIRECTION
    return None


def _only_worsens(points: list[float]) -> bool:
    if len(points) < 5:
        return False
    rise = curves.mean(points[-3:]) - curves.mean(points[:2])
    return rise > max(
        0.1 * abs(points[0]), 3 * curves.noise(points), 10 * (points[0] - min(points))
    )


def describe(job: Job) -> str | None:
    found = doubt(job)
    return found and _SENTENCES[found].format(metric=job.spec.metric, mode=job.spec.mode)

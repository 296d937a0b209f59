"""The stop rules. They apply only to jobs that chose one."""

import math
from statistics import fmean
from typing import TypeGuard

from mlsched.model.events import Sample
from mlsched.model.family import Family
from mlsched.model.job import Job, Reason
from mlsched.model.progress import Curve, Doubt, Progress
from mlsched.model.spec import JobSpec
from mlsched.scheduling.predict import cautions, curves, doubts, jumps, traces
from mlsched.scheduling.predict.cautions import Caution
from mlsched.scheduling.predict.outlook import FEWEST_POINTS, Outlook, outlook
from mlsched.scheduling.predict.plateaus import TOLERANCE
from mlsched.scheduling.predict.remaining import total_steps
from mlsched.scheduling.predict.traces import Run

NON_FINITE_LIMIT = 5
#: No verdict rests on fewer reports, unless the job's last step is known.
MIN_POINTS_OPEN_ENDED = 20
#: The chance of a gain that `converged` accepts: the first times the share of the run that a stop
#: would save, up to the second. The third is for a run whose end is unknown.
_RISK_PER_SAVING, _MOST_RISK, _OPEN_ENDED_RISK = 0.4, 0.1, 0.05
#: A target is given up when the chance of getting even half way to it is below this.
_TARGET_RISK = 0.005
_NOISE_POINTS = 20


def verdict(rule: str, job: Job, samples: list[Sample], family: Family) -> Reason | None:
    """Why the rule stops the job after these absorbed samples, or None if it does not."""
    spec, progress = job.spec, job.progress
    if rule == "never" or progress.doubt in (Doubt.LR_SEARCH, Doubt.SEVERAL_RUNS):
        return None
    if (broken := progress.broken) and broken.non_finite_run >= NON_FINITE_LIMIT:
        return Reason.DIVERGED
    if (progress.step or 0) < spec.min_steps or rule == "halving" or doubts.doubt(job):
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
    if broken or progress.step == total_steps(job) or not (run := traces.judged_run(job, family)):
        return None
    if len(run.points) < (FEWEST_POINTS if run.total else MIN_POINTS_OPEN_ENDED):
        return None
    if not curve.chances:
        curve.chances = list(outlook(run, traces.comparable(family, run)).chances)
    if rule == "converged":
        reason, is_met = Reason.CONVERGED, Outlook(curve.chances).chance(TOLERANCE) < risk(run)
    else:
        gap = run.best - (spec.target or 0.0) * (1 if spec.mode == "min" else -1)
        chance = Outlook(curve.chances).chance(gap / 2 / run.scale)
        reason, is_met = Reason.TARGET_UNREACHABLE, chance < _TARGET_RISK
    return reason if is_met and not caution(job, run, family) else None


def risk(run: Run) -> float:
    """A small saving is worth only a small risk."""
    if run.share is None:
        return _OPEN_ENDED_RISK
    return min(_MOST_RISK, _RISK_PER_SAVING * (1 - run.share))


def caution(job: Job, run: Run, family: Family) -> Caution | None:
    earlier = traces.comparable(family, run)
    if not earlier and (job.progress.step or 0) < jumps.earliest_stop_step(job, family):
        return Caution.EARLIER_LEAP
    return cautions.caution(run, earlier, total_steps(job))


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

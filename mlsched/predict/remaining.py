"""How long a job still has to run."""

import math
from statistics import median

from mlsched.model.family import Family
from mlsched.model.job import Job

#: A family's usual length moves in steps of this ratio, so that its queued jobs keep their order.
_STEP = 1.25


def limit_seconds(job: Job, now: float) -> float | None:
    """What its time limit leaves it: the one figure here that is a promise."""
    if job.spec.time_seconds is None:
        return None
    return max(0.0, job.spec.time_seconds - (job.attempt.run_seconds(now) if job.attempt else 0))


def _lengths(family: Family, workers: int) -> list[float]:
    alike = [run.seconds for run in family.runs if run.workers == workers]
    return alike or [run.seconds for run in family.runs]


def typical_seconds(family: Family, workers: int) -> float | None:
    if not (lengths := _lengths(family, workers)):
        return None
    return float(_STEP ** round(math.log(max(median(lengths), 0.01), _STEP)))


def estimated_seconds(job: Job, family: Family, now: float) -> float | None:
    """From its own speed, or else from earlier runs of its family."""
    progress = job.progress
    if job.spec.steps and progress.step is not None and progress.seconds_per_step is not None:
        left = job.spec.steps - progress.step
        return left * progress.seconds_per_step if left >= 0 else None
    if not job.attempts:
        return typical_seconds(family, job.spec.workers)
    # Earlier runs that were shorter than this one already is say nothing about its end.
    ran = job.run_seconds(now)
    longer = [seconds for seconds in _lengths(family, job.spec.workers) if seconds > ran]
    return median(longer) - ran if longer else None


def remaining_seconds(job: Job, family: Family, now: float) -> float | None:
    """The estimate, and never beyond its time limit."""
    known = (estimated_seconds(job, family, now), limit_seconds(job, now))
    return min((seconds for seconds in known if seconds is not None), default=None)

"""How long a job still has to run."""

from collections.abc import Sequence
from statistics import median

from mlsched.model.job import Job


def limit_seconds(job: Job, now: float) -> float | None:
    """What its time limit leaves it: the one figure here that is a promise."""
    if job.spec.time_seconds is None:
        return None
    return max(0.0, job.spec.time_seconds - (job.attempt.run_seconds(now) if job.attempt else 0))


def remaining_seconds(job: Job, family_seconds: Sequence[float], now: float) -> float | None:
    """From its own speed, else from earlier runs of its family; never beyond its time limit."""
    progress, estimate = job.progress, None
    if job.spec.steps and progress.step is not None and progress.seconds_per_step is not None:
        estimate = (job.spec.steps - progress.step) * progress.seconds_per_step
    elif family_seconds:
        # Earlier runs that were shorter than this one already is say nothing about its end.
        ran = job.run_seconds(now)
        longer = [seconds for seconds in family_seconds if seconds > ran]
        estimate = median(longer) - ran if longer else None
    known = [s for s in (estimate, limit_seconds(job, now)) if s is not None and s >= 0]
    return min(known, default=None)

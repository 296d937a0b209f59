"""How long a job still has to run."""

import math
from bisect import bisect_right
from functools import lru_cache
from statistics import median

from mlsched.model.family import Family, Run
from mlsched.model.job import Job

#: A family's usual length moves in steps of this ratio, so that its queued jobs keep their order.
_STEP = 1.25


def limit_seconds(job: Job, now: float) -> float | None:
    """What its time limit leaves it: the one figure here that is a promise."""
    if job.spec.time_seconds is None:
        return None
    return max(0.0, job.spec.time_seconds - (job.attempt.run_seconds(now) if job.attempt else 0))


@lru_cache(1024)
def _lengths(runs: tuple[Run, ...], workers: int) -> tuple[list[float], float | None]:
    """In order, and the usual one."""
    alike = [run.seconds for run in runs if run.workers == workers]
    if not (lengths := sorted(alike or [run.seconds for run in runs])):
        return [], None
    return lengths, float(_STEP ** round(math.log(max(median(lengths), 0.01), _STEP)))


def typical_seconds(family: Family, workers: int) -> float | None:
    return _lengths(family.runs, workers)[1]


def estimated_seconds(job: Job, family: Family, now: float) -> float | None:
    """From its own speed, or else from earlier runs of its family."""
    progress = job.progress
    if job.spec.steps and progress.step is not None and progress.seconds_per_step is not None:
        left = job.spec.steps - progress.step
        return left * progress.seconds_per_step if left >= 0 else None
    if not job.attempts:
        return typical_seconds(family, job.spec.workers)
    # Earlier runs that were shorter than this one already is say nothing about its end.
    ran, lengths = job.run_seconds(now), _lengths(family.runs, job.spec.workers)[0]
    longer = lengths[bisect_right(lengths, ran) :]
    return median(longer) - ran if longer else None


def remaining_seconds(job: Job, family: Family, now: float) -> float | None:
    """The estimate, and never beyond its time limit."""
    known = (estimated_seconds(job, family, now), limit_seconds(job, now))
    return min((seconds for seconds in known if seconds is not None), default=None)

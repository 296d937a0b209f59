"""How long a job still has to run."""

import math
from bisect import bisect_right
from functools import lru_cache

from mlsched.model.family import Family, PastRun
from mlsched.model.job import Job
from mlsched.scheduling.predict.curves import median

#: A family's usual length moves in steps of this ratio, so that its queued jobs keep their order.
_STEP = 1.25


def limit_seconds(job: Job, now: float) -> float | None:
    """The time left before the job's time limit. Unlike the estimates, this is guaranteed."""
    if job.spec.time_seconds is None:
        return None
    return max(0.0, job.spec.time_seconds - (job.attempt.run_seconds(now) if job.attempt else 0))


@lru_cache(1024)
def _lengths(runs: tuple[PastRun, ...], workers: int) -> tuple[list[float], float | None]:
    """The sorted lengths of past runs (with as many workers, if any), and the typical length."""
    alike = [run.seconds for run in runs if run.workers == workers]
    if not (lengths := sorted(alike or [run.seconds for run in runs])):
        return [], None
    return lengths, float(_STEP ** round(math.log(max(median(lengths), 0.01), _STEP)))


def typical_seconds(family: Family, workers: int) -> float | None:
    return _lengths(family.runs, workers)[1]


def total_steps(job: Job) -> float | None:
    """The job's total steps, from `--steps` or else from its trainer or its output."""
    return job.spec.steps or job.progress.total_steps


def total_not_passed(job: Job) -> float | None:
    """Its total steps, unless it has gone past them, which shows them to be wrong."""
    total = total_steps(job)
    return total if total and (job.progress.step or 0) <= total else None


def share_done(job: Job) -> float | None:
    total, step = total_steps(job), job.progress.step
    return step / total if total and step is not None and 0 <= step <= total else None


def seconds_at_own_speed(job: Job) -> float | None:
    speed, done = job.progress.seconds_per_step, share_done(job)
    if speed is None or done is None:
        return None
    return ((total_steps(job) or 0) - (job.progress.step or 0)) * speed


def estimated_seconds(job: Job, family: Family, now: float) -> float | None:
    """The remaining time, from the job's own speed or else from its family's earlier runs."""
    progress = job.progress
    has_speed = progress.step is not None and progress.seconds_per_step is not None
    if progress.total_steps or (job.spec.steps and has_speed):
        return seconds_at_own_speed(job)
    if not job.attempts:
        return typical_seconds(family, job.spec.workers)
    # Earlier runs that were shorter than this one already is say nothing about its end.
    ran, lengths = job.run_seconds(now), _lengths(family.runs, job.spec.workers)[0]
    longer = lengths[bisect_right(lengths, ran) :]
    return median(longer) - ran if longer else None


def remaining_seconds(job: Job, family: Family, now: float) -> float | None:
    """The estimated remaining time, capped by the time limit."""
    known = (estimated_seconds(job, family, now), limit_seconds(job, now))
    return min((seconds for seconds in known if seconds is not None), default=None)

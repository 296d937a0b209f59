"""Trying sizes that a family has never run at, on hardware that nobody wants.

Speed often dips where a job first crosses nodes and then rises again, which no fit to the sizes
below the dip can show. Optimus samples a few sizes before each job for the same reason.
"""

from collections import defaultdict

from mlsched.scheduling.elastic.pool import Pool
from mlsched.scheduling.elastic.sizes import PAUSED, Size, Sizes

#: A trial costs a restart plus this time. A job needs this multiple of that cost left to run.
_MEASURING_SECONDS, _PAYBACK = 20.0, 50
#: A job with this many attempts that ended before their speed was measured gets no trials.
_MOST_UNMEASURED = 4


def with_trials(jobs: list[Sizes], chosen: list[Size], pool: Pool, now: float) -> list[Size]:
    """Give one job of each family an untried size in place of its chosen one."""
    families = defaultdict(list)
    for index, sizes in enumerate(jobs):
        measured = any(attempt.measured for attempt in sizes.job.attempts)
        if measured and sizes.job.spec.is_resizable and chosen[index] is not PAUSED:
            families[sizes.job.family].append(index)
    for members in families.values():
        # Prefer a job that is already changing size, and otherwise the one with the most work.
        index = max(members, key=lambda i: (not _is_settled(jobs[i]), jobs[i].work))
        if trial := _trial(jobs[index], chosen[index], pool, now):
            chosen[index] = pool.move(chosen[index], trial)
    return chosen


def _is_settled(sizes: Sizes) -> bool:
    return sizes.current is not None and sizes.job.attempts[-1].measured


def _trial(sizes: Sizes, best: Size, pool: Pool, now: float) -> Size | None:
    job, current, seconds = sizes.job, sizes.current, sizes.seconds_left(best) / _PAYBACK
    if current and not _is_settled(sizes):
        waits = not sizes.has_tried(current) and job.attempts[-1].run_seconds(now) < seconds
        return current if waits and pool.allows(best, current) else None
    wasted = sum(not attempt.measured for attempt in job.attempts)
    if wasted >= _MOST_UNMEASURED or seconds < sizes.restart_seconds + _MEASURING_SECONDS:
        return None
    found = (size for size in sizes.landmarks(best.gpu_type) if pool.allows(best, size))
    # Without servers, the fit is sure enough of the sizes below the best.
    trial = next((size for size in found if job.spec.server_range or not size.within(best)), None)
    return trial and trial._replace(firm=True, rate=2 * best.rate)  # as if it were faster

"""Following a job's learning rate, since a curve leaps when the rate drops or restarts."""

from mlsched.model.progress import Schedule

#: Below this share of its peak, a further fall of the rate gains next to nothing.
_LOW = 0.02
#: A cosine cycle spends its last 9% that low, and then restarts. So a rate is spent only once it
#: has been low for a larger share of the run so far.
_LOW_FOR = 0.12
#: A rise by this factor, after a fall by the same, is a restart.
_RESTART = 1.5


def follow(schedule: Schedule | None, rate: float, step: float) -> Schedule:
    if schedule is None:
        return Schedule(rate, rate, rate)
    if rate != schedule.rate:
        schedule.rate, schedule.changed_at = rate, step
    has_fallen = schedule.lowest * _RESTART < schedule.peak
    schedule.has_restarted |= has_fallen and rate > schedule.lowest * _RESTART
    if rate > schedule.peak:
        schedule.peak = schedule.lowest = rate
    schedule.lowest = min(schedule.lowest, rate)
    if rate > _LOW * schedule.peak:
        schedule.low_since = None
    elif schedule.low_since is None:
        schedule.low_since = step
    return schedule


def is_spent(schedule: Schedule, step: float) -> bool:
    """Whether the rate has done all that it is going to do for the curve."""
    # A script may lower a rate behind its trainer's back.
    is_fixed = schedule.is_fixed and schedule.lowest == schedule.peak
    since = schedule.changed_at if is_fixed else schedule.low_since
    return since is not None and since <= (1 - _LOW_FOR) * step and not schedule.has_restarted

"""When a flat curve must not be believed, whatever the forecast says: it may yet leap."""

from collections.abc import Sequence
from enum import StrEnum

from mlsched.model.progress import Schedule, Trace
from mlsched.scheduling.predict import plateaus, schedules
from mlsched.scheduling.predict.traces import Run

#: The usual schedules have made the drops that matter by this share of a run.
_PAST_THE_DROPS = 0.8
#: A rate that is held steady and decayed at the end has begun its decay by this share.
_PAST_THE_DECAYS = 0.92
#: A rate that has yet to fall is waited for, unless the plateau has lasted within this share.
_BARELY_BEGUN = 0.025
#: A curve that has not moved may be warming up, for so many reports or this share of the run.
_WARM_UP_REPORTS, _WARM_UP_SHARE = 50, 1 / 3
#: An earlier run speaks for this one if their best values were so close at this stage.
_ALIKE = 0.05


class Caution(StrEnum):
    RESTARTS = "its learning rate restarts"
    YET_TO_FALL = "its learning rate has yet to fall"
    WARMING_UP = "it may still be warming up"
    UNKNOWN_SCHEDULE = "it gives no learning rate, and no earlier run shows whether that will drop"
    LATE_DECAY = "it gives no learning rate, and falls as it would before a last decay of that"
    EARLIER_LEAP = "earlier runs leapt from a plateau later than this"


def caution(run: Run, earlier: Sequence[Trace], total: float | None) -> Caution | None:
    """`total` is the job's last step, even if that is too unsure for the forecast."""
    now = run.origin + run.step
    share = now / total if total and now <= total else None
    if plateaus.has_lasted(run, share) and not (run.schedule and (share or 0) >= _BARELY_BEGUN):
        return None
    if run.schedule and run.schedule.peak > 0:
        if found := _of_schedule(run, run.schedule, earlier):
            return found
    elif share is not None and share < _PAST_THE_DECAYS and plateaus.falls_steadily(run):
        return Caution.LATE_DECAY
    elif not any(_is_past_the_drops(trace, run) for trace in earlier) and plateaus.has_learnt(run):
        is_late = (share or 0) >= _PAST_THE_DROPS
        is_clear = is_late or plateaus.is_calm(run) or plateaus.is_worse_by(run, 0.1)
        return None if is_clear else Caution.UNKNOWN_SCHEDULE
    is_early = len(run.points) * run.stride < _WARM_UP_REPORTS and (share or 0) < _WARM_UP_SHARE
    is_unmoved = not (plateaus.has_learnt(run) or plateaus.is_worse_by(run, 0.1))
    return Caution.WARMING_UP if is_early and is_unmoved and not earlier else None


def _of_schedule(run: Run, schedule: Schedule, earlier: Sequence[Trace]) -> Caution | None:
    if schedules.is_spent(schedule, run.origin + run.step) or _will_not_matter(run, earlier):
        return None
    if schedule.has_restarted:
        return Caution.RESTARTS
    # What a falling rate has not cured by half way, the rest of its fall will not cure.
    is_overfitting = schedule.rate <= schedule.peak / 2 and plateaus.is_worse_by(run, 0.05)
    return None if is_overfitting else Caution.YET_TO_FALL


def _will_not_matter(run: Run, earlier: Sequence[Trace]) -> bool:
    """Whether whole earlier runs show that the rate changes no more, or that this gains nothing."""
    whole = [t for t in earlier if t.is_complete and t.rate_changed_at is not None]
    changes = [(t.rate_changed_at or 0) / t.step for t in whole if run.place_in(t) < 1]
    if changes and max(changes) <= min(map(run.place_in, whole)):
        return True
    return max(plateaus.later_gains(run, whole, _ALIKE), default=1) <= plateaus.TOLERANCE


def _is_past_the_drops(trace: Trace, run: Run) -> bool:
    if trace.is_complete:
        return run.place_in(trace) < 1
    return trace.step >= _PAST_THE_DROPS * trace.total if trace.total else not run.total

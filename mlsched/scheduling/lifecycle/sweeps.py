"""Halving a running sweep. A doubtful job that may be suspended waits until the rest have run."""

from itertools import islice

from mlsched.model import ids
from mlsched.model.events import Sample
from mlsched.model.job import Job, Reason, State
from mlsched.scheduling.lifecycle import eviction, suspension
from mlsched.scheduling.predict import halving
from mlsched.scheduling.predict.halving import Standing
from mlsched.scheduling.predict.progress import absorb
from mlsched.scheduling.queue import LiveArray
from mlsched.scheduling.state import ClusterState

#: Each job that waits keeps its memory.
MOST_SET_ASIDE = 16
#: If none of a sweep's jobs has run for so long, that memory may be what holds the rest back.
_STALLED_SECONDS = 10.0
_MOST_COUNTED = 100


def absorb_and_judge(
    state: ClusterState, job: Job, array: LiveArray, samples: list[Sample], now: float
) -> Reason | None:
    """Add samples to the job's progress, and judge it at each rung among them."""
    standing, was_validated = Standing.PROMISING, array.record.validated
    for sample in samples:
        absorb(job, job.attempts[-1], [sample])
        if halving.reaches_rung(job, sample, array.record):
            state.changes.arrays[ids.array_of(job.id)] = array.record
            # Reports that came together are no worse evidence than the first of them.
            standing = halving.standing(job, array.record, _to_come(job, array))
    if array.record.validated != was_validated:
        state.changes.arrays[ids.array_of(job.id)] = array.record
    if standing is Standing.DOUBTFUL and _may_wait(state, job, array, now):
        job.held = job.is_set_aside = True
        suspension.suspend(state, job, now)
    return Reason.HALVED if standing is Standing.HOPELESS else None


def _to_come(job: Job, array: LiveArray) -> int:
    step = job.progress.step or 0
    behind = (each for each in array.unfinished.values() if (each.progress.step or 0) < step)
    return len(list(islice(behind, _MOST_COUNTED)))


def _has_unstarted(state: ClusterState, array: LiveArray) -> bool:
    return any(job.id in state.queue and not job.attempt for job in array.unfinished.values())


def _may_wait(state: ClusterState, job: Job, array: LiveArray, now: float) -> bool:
    if not job.spec.preemptible or job.state is not State.RUNNING or job.held:
        return False
    if eviction.unsuspendable(job) or eviction.recent_refusal(job, now):
        return False
    waiting = sum(each.is_set_aside for each in array.unfinished.values())
    return waiting < MOST_SET_ASIDE and _has_unstarted(state, array)


def review(state: ClusterState, now: float) -> None:
    """Judge the jobs that were set aside, once their sweeps have no other job to start."""
    aside = [job for job in state.suspended.values() if job.is_set_aside]
    for name in {ids.array_of(job.id) for job in aside}:
        array = state.arrays[name]
        jobs = [job for job in aside if job.id in array.unfinished]
        latest = max(job.attempts[-1].suspended_at or 0 for job in jobs)
        is_idle = not any(job.holds_devices for job in array.unfinished.values())
        if _has_unstarted(state, array) and not (is_idle and now > latest + _STALLED_SECONDS):
            continue
        for job in jobs:
            job.held = job.is_set_aside = False
            # Even a hopeless job wakes, so that its script can end in its own way.
            if halving.standing(job, array.record, _to_come(job, array)) is Standing.HOPELESS:
                job.attempts[-1].withheld = Reason.HALVED
            state.enqueue(job)
            state.rankings.ask(job.id)
            state.touch_job(job)

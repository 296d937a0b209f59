"""Keeping what a finished job teaches about its family, and what its stop rule saved."""

from msgspec.structs import replace

from mlsched.model.family import Family, PastRun
from mlsched.model.job import Job
from mlsched.scheduling.predict import remaining, traces
from mlsched.scheduling.resources.accounts import allocated
from mlsched.scheduling.state import ClusterState

RUNS_KEPT = 20
FAMILIES_KEPT = 10_000


def store(state: ClusterState, name: str, family: Family) -> None:
    state.families.pop(name, None)  # so that it becomes the newest
    state.families[name] = state.changes.families[name] = family
    if len(state.families) > FAMILIES_KEPT:
        del state.families[oldest := next(iter(state.families))]
        state.changes.families[oldest] = None


def remember(state: ClusterState, job: Job, at: float) -> None:
    name = job.family
    before = state.families.get(name, Family())
    seconds, spec = round(job.run_seconds(at), 3), job.spec
    work = round(job.worker_seconds(at), 3)
    run = PastRun(seconds, spec.workers, work, spec.gpus, int(job.submitted_at))
    learnt = traces.learn(before, job)
    store(state, name, replace(learnt, runs=(*before.runs, run)[-RUNS_KEPT:]))


def note_saving(state: ClusterState, job: Job, at: float) -> None:
    """Estimate the time that a stopped job had left. Nothing is counted if its end is unknown."""
    seconds = remaining.seconds_at_own_speed(job)
    if seconds is None or not job.attempts:
        return
    if job.spec.time_seconds:
        seconds = min(seconds, max(0.0, job.spec.time_seconds - job.attempts[-1].run_seconds(at)))
    job.saved_seconds = round(seconds, 3)
    state.changes.savings.append((job.user, allocated(job), at, seconds))

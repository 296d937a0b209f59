"""Keeping what a finished job teaches about its family."""

from msgspec.structs import replace

from mlsched.model.family import Family, PastRun
from mlsched.model.job import Job
from mlsched.scheduling.predict import jumps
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
    store(state, name, replace(jumps.learn(before, job), runs=(*before.runs, run)[-RUNS_KEPT:]))

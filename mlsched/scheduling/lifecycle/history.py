"""Keeping what a finished job teaches about its family."""

from itertools import islice

from msgspec.structs import replace

from mlsched.model.family import Family, PastRun
from mlsched.model.job import Job
from mlsched.scheduling.predict import jumps
from mlsched.scheduling.predict.remaining import typical_seconds
from mlsched.scheduling.state import ClusterState

RUNS_KEPT = 20
FAMILIES_KEPT = 10_000
#: When a family's usual length changes, this many of its oldest queued jobs are reranked at once.
#: The rest follow as their priorities fall due.
REVIEWED_AT_ONCE = 200


def store(state: ClusterState, name: str, family: Family) -> None:
    state.families.pop(name, None)  # so that it becomes the newest
    state.families[name] = state.changes.families[name] = family
    if len(state.families) > FAMILIES_KEPT:
        del state.families[oldest := next(iter(state.families))]
        state.changes.families[oldest] = None


def remember(state: ClusterState, job: Job, at: float) -> None:
    name = job.family
    before = state.families.get(name, Family())
    runs = (*before.runs, PastRun(job.run_seconds(at), job.spec.workers, job.worker_seconds(at)))[
        -RUNS_KEPT:
    ]
    store(state, name, after := replace(jumps.learn(before, job), runs=runs))
    waiting, workers = state.queue.of_family(name), job.spec.workers
    if waiting and typical_seconds(before, workers) != typical_seconds(after, workers):
        for job_id in islice(waiting, REVIEWED_AT_ONCE):
            state.rankings.ask(job_id)

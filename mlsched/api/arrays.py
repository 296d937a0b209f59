"""An array as a whole: one record that stands for it, and its leaderboard."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from mlsched.model import ids
from mlsched.model.arrays import Array, ArrayRecord
from mlsched.model.job import Attempt, Job, State
from mlsched.model.progress import Doubt
from mlsched.scheduling.predict import doubts


def overall_state(jobs: Iterable[Job]) -> State:
    present = {job.state for job in jobs}
    order = (
        State.RUNNING,
        State.STARTING,
        State.STOPPING,
        State.SUSPENDED,
        State.QUEUED,
        State.FAILED,
    )
    return next((s for s in (*order, State.CANCELLED) if s in present), State.SUCCEEDED)


def tally(jobs: Iterable[Job]) -> str:
    counts = Counter(job.state for job in jobs)
    return ", ".join(f"{counts[state]} {state}" for state in State if counts[state])


def as_one_job(record: ArrayRecord, jobs: Sequence[Job]) -> Job:
    first, state = jobs[0], overall_state(jobs)
    element = first.spec.element
    assert element
    array = Array(record.indices, element.limit, tuple(element.parameters), (), record.rerun_of)
    spec = replace(first.spec, name=record.name, element=None, expands=array)
    whole = Job(ids.array_of(first.id), first.user, first.number, spec, first.submitted_at, state)
    whole.message, whole.held = tally(jobs), all(j.held for j in jobs if not j.state.finished)
    whole.slurm_ids = first.slurm_ids and (first.slurm_ids[0],) * 2
    if state.finished:
        whole.finished_at = max(job.finished_at or job.submitted_at for job in jobs)
    if starts := [job.started_at for job in jobs if job.started_at is not None]:
        whole.attempts = [Attempt(min(starts), [], min(starts), whole.finished_at)]
    return whole


def _held_seconds(job: Job, now: float) -> list[tuple[Attempt, float]]:
    spans = ((a, (a.finished_at or now) - a.placed_at) for a in job.attempts)
    return [(attempt, max(0.0, span - attempt.suspended_seconds(now))) for attempt, span in spans]


def has_broken_down(job: Job) -> bool:
    return bool(job.progress.broken) or doubts.doubt(job) is Doubt.PLACEHOLDER


def leaderboard(jobs: Iterable[Job], now: float) -> list[dict[str, Any]]:
    """Rank the jobs, best first. Jobs with a broken loss, and then those with none, go last."""

    def merit(job: Job) -> tuple[bool, bool, float]:
        best = job.progress.best
        return (
            best is None,
            has_broken_down(job),
            (best or 0) * (1 if job.spec.mode == "min" else -1),
        )

    return [
        {
            "id": job.id,
            "parameters": job.spec.element.parameters if job.spec.element else {},
            "state": job.state.value,
            "reason": job.reason and job.reason.value,
            "metric": job.spec.metric,
            "best": job.progress.best,
            "value": None if job.progress.broken else job.progress.decisive.last,
            "step": job.progress.step,
            "core_hours": sum(a.cores * s for a, s in _held_seconds(job, now)) / 3600,
            "gpu_hours": sum(a.gpus * s for a, s in _held_seconds(job, now)) / 3600,
        }
        for job in sorted(jobs, key=merit)
    ]

"""The ingredients of MLF-H's priority, which `mlf-h` and `auto` share.

The paper leaves units and edge cases open. The constants here settle them, and docs/policies.md
gives the reasons.
"""

import math
from bisect import bisect_right
from functools import cache

from mlsched.model.job import Job
from mlsched.model.spec import JobSpec
from mlsched.scheduling.predict import curves
from mlsched.scheduling.view import View

#: The unit of run time, slack and remaining time.
HORIZON_SECONDS = 3600.0
#: The gain of a job that has not run, reports nothing, or is too noisy to judge.
UNKNOWN_GAIN = 0.6
#: The gain of a flat loss. Above zero, so that urgency still orders such jobs.
FLAT_GAIN = 0.1
#: The deadline factor with no slack left: about the worth of a new job of middling urgency.
DEADLINE_PEAK = 5.0
#: Times count in steps of this ratio, so that a long queue is not ranked afresh every second.
_STEP = 1.25
#: In a long queue, steps are stretched so that about this many jobs are reranked per second.
_RANKED_PER_SECOND = 100
_STEPS = [_STEP**power for power in range(200)]


def gain(job: Job) -> float:
    if (broken := job.progress.broken) and broken.non_finite_run > 1:
        return FLAT_GAIN
    pace = curves.pace(job.progress, job.spec.mode)
    # Healthy losses slow down early on. The root keeps them apart from those that are flat.
    return UNKNOWN_GAIN if pace is None else round(max(FLAT_GAIN, math.cbrt(pace)), 3)


def iteration(ran_seconds: float) -> float:
    return _iteration(stepped(ran_seconds))


@cache
def _iteration(step: float) -> float:
    return round(1 + math.log1p(step / HORIZON_SECONDS), 3)


def slack_seconds(job: Job, remaining: float | None, now: float) -> float | None:
    """How long the job can wait and still meet its deadline. None with no deadline ahead."""
    if job.spec.deadline_at is None or job.spec.deadline_at < now:
        return None
    return job.spec.deadline_at - now - (remaining or 0)


def nearness(seconds: float) -> float:
    """The paper's 1 / time, without its pole: 1 at zero, a half at the horizon."""
    return HORIZON_SECONDS / (HORIZON_SECONDS + seconds)


def stepped(seconds: float) -> float:
    return _STEPS[bisect_right(_STEPS, seconds * (1 + 2e-10)) - 1] if seconds >= 1 else 0.0


def next_step(job: Job, view: View, waited: float, slack: float | None) -> float:
    """When the job's wait, run time or slack will next have moved by a step."""
    running = job.holds_devices
    passed = job.run_seconds(view.now) if running else waited
    soonest = max(1.0, _STEP * stepped(passed)) - passed
    if running:
        soonest = max(soonest, HORIZON_SECONDS / 60)
    elif view.queue_length > _RANKED_PER_SECOND:
        soonest = max(soonest, min(view.queue_length / _RANKED_PER_SECOND, HORIZON_SECONDS / 6))
    if slack is not None and job.spec.deadline_at is not None:
        shrunk = max(1.0, (1 - 1 / _STEP) * slack) if slack > 0 else math.inf
        soonest = min(soonest, shrunk, job.spec.deadline_at - view.now + 1e-3)
    return view.now + soonest


def task_weights(spec: JobSpec, gamma: float) -> list[tuple[float, float]]:
    """For each task, the factors on the learning term and on the other three."""
    if not spec.graph:
        return [(1.0, 1.0)] * spec.task_count
    weights = [(0.0, 0.0)] * len(spec.graph)
    for index in reversed(range(len(spec.graph))):
        learning, rest = spec.graph[index].size, 1.0
        for child in spec.graph[index].children:
            learning += gamma * weights[child][0]
            rest += gamma * weights[child][1]
        weights[index] = (learning, rest)
    return weights

"""Turns: how long a job is left alone by policies that share time, and before it is moved."""

from mlsched.model.job import Job
from mlsched.scheduling.passes.victims import GivesWay
from mlsched.scheduling.view import View

#: A turn lasts at least this share of all earlier ones, which bounds what restarts cost a long job.
_GROWTH = 0.25


def turn_end(job: Job, shortest_seconds: float) -> float:
    began = job.attempts[-1].rebooked_at or job.attempts[-1].placed_at
    return began + max(shortest_seconds, _GROWTH * job.run_seconds(began))


def next_review(job: Job, view: View) -> float:
    """When to rerank a job: at the end of its turn, or after a time that grows with its age."""
    if job.holds_devices and (end := turn_end(job, view.settings.turn_seconds)) > view.now:
        return end
    return view.now + max(view.settings.turn_seconds, _GROWTH * (view.now - job.submitted_at))


def after_its_turn(view: View) -> GivesWay:
    ends: dict[str, float] = {}

    def gives_way(running: Job, waiting: Job, overdue: bool) -> bool:
        if running.id not in ends:
            ends[running.id] = turn_end(running, view.settings.turn_seconds)
        return view.now >= ends[running.id]

    return gives_way

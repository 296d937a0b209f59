"""HyperSched (Liaw et al., SoCC 2019), as MLFS uses it for a whole cluster.

A job ranks by how much its score is forecast to improve before its deadline, relative to its best
so far and per GPU. A job too new to forecast goes first. One that has stalled, or whose deadline
has passed, pauses unless there is room to spare.
"""

import math

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.passes import turns
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.predict import curves
from mlsched.scheduling.predict.forecast import MIN_POINTS, forecast, full_length
from mlsched.scheduling.view import View

_NEW = 1.0


def _gain(job: Job, now: float) -> float:
    left = math.inf if job.spec.deadline_at is None else job.spec.deadline_at - now
    points = curves.as_loss(job.progress.decisive, job.spec.mode)
    if left <= 0:
        return 0.0
    if len(points) < MIN_POINTS:
        return _NEW
    by_deadline = len(points) * (1 + left / max(1e-3, job.run_seconds(now)))
    fall = forecast(points, min(by_deadline, full_length(job, len(points)) or 4 * len(points))).fall
    return min(_NEW, fall / (abs(min(points)) or 1.0))


class HyperSched(BasePolicy):
    summary = "the largest forecast gain before the deadline first; stalled jobs pause"
    reads_reports = True

    def priority(self, job: Job, view: View) -> Priority:
        value = _gain(job, view.now) / (job.spec.total_gpus or 1)
        until = turns.next_review(job, view) if value or job.holds_devices else None
        if until and value and job.spec.deadline_at:
            until = min(until, job.spec.deadline_at)
        return Priority(value, {"gain by the deadline": value}, {}, until)

    def plan(self, view: View) -> Plan:
        return SchedulingPass(
            view, self.placement(view), gives_way=turns.after_its_turn(view)
        ).run()

"""SLAQ (Zhang et al., SoCC 2017): resources go where they will lower a loss the most.

A job ranks by the fall of its loss that is forecast for its next turn, as a share of the largest
fall that it has had between two reports, per GPU. A job that has not reported yet goes first.
"""

from itertools import pairwise

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.passes import turns
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.predict import curves
from mlsched.scheduling.predict.forecast import MIN_POINTS, forecast
from mlsched.scheduling.view import View

_NEW = 1000.0


def _normalised_fall(job: Job, view: View) -> float | None:
    progress = job.progress
    curve = progress.training if progress.training.points else progress.validation
    points = curves.as_loss(curve, job.spec.mode)
    if len(points) < 2:
        return None
    largest = max(before - after for before, after in pairwise(points))
    if largest <= 0:
        return 0.0
    ahead = len(points) * view.settings.turn_seconds / max(1e-3, job.run_seconds(view.now))
    if len(points) < MIN_POINTS:
        return max(0.0, points[-2] - points[-1]) * min(ahead, len(points)) / largest
    return forecast(points, len(points) + ahead).fall / largest


class Slaq(BasePolicy):
    summary = "the largest forecast fall of the loss per GPU and turn first"
    reads_reports = True

    def priority(self, job: Job, view: View) -> Priority:
        fall = _normalised_fall(job, view)
        value = _NEW if fall is None else min(_NEW, fall / (job.spec.total_gpus or 1))
        until = turns.next_review(job, view) if job.holds_devices else None
        return Priority(value, {"loss reduction": value}, {}, until)

    def plan(self, view: View) -> Plan:
        return SchedulingPass(
            view, self.placement(view), gives_way=turns.after_its_turn(view)
        ).run()

"""Tiresias (Gu et al., NSDI 2019): least attained service, in a few queues.

A job's service is its GPUs times the time for which it has held them. At each of
`tiresias.thresholds` it drops to the tail of the next queue. The cluster is handed out queue by
queue, in order of entry, skipping jobs that do not fit.
"""

from bisect import bisect_right

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.passes.victims import always
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.view import View

#: Scales a time of entry to below one queue.
_EPOCH_SECONDS = 2.0**33


def _entered_at(job: Job, seconds: float, now: float) -> float:
    """When the job's total time holding GPUs reached `seconds`."""
    for attempt in job.attempts:
        held = (now if attempt.finished_at is None else attempt.finished_at) - attempt.placed_at
        if held >= seconds - 1e-6:
            return attempt.placed_at + seconds
        seconds -= held
    return now


class Tiresias(BasePolicy):
    summary = "the least attained GPU time first, in a few queues"
    needs_exact_timers = True

    def priority(self, job: Job, view: View) -> Priority:
        thresholds, now = view.settings.thresholds, view.now
        gpus = job.spec.total_gpus or job.spec.workers
        held = now - job.submitted_at - job.waited_seconds(now)
        level = bisect_right(thresholds, (held + 1e-6) * gpus)
        entered = _entered_at(job, thresholds[level - 1] / gpus, now) if level else job.submitted_at
        until = None
        if job.holds_devices and level < len(thresholds):
            until = now + thresholds[level] / gpus - held
        parts = {"queue": float(len(thresholds) - level), "entry": 1 - entered / _EPOCH_SECONDS}
        return Priority(sum(parts.values()), parts, {}, until)

    def plan(self, view: View) -> Plan:
        return SchedulingPass(view, self.placement(view), gives_way=always).run()

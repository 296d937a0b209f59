"""Equal shares between jobs.

A job's size is fixed, so shares are evened out over time: whoever has had the fewest GPUs, on
average since its arrival, has the next turn.
"""

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.passes import turns
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.view import View


class Fair(BasePolicy):
    summary = "equal shares between jobs, by taking turns"

    def priority(self, job: Job, view: View) -> Priority:
        had = job.run_seconds(view.now) * (job.spec.total_gpus or job.spec.workers)
        share = round(had / max(1.0, view.now - job.submitted_at), 4)
        until = turns.next_review(job, view) if job.attempts else None
        return Priority(-share, {"share so far": -share}, {}, until)

    def plan(self, view: View) -> Plan:
        return SchedulingPass(
            view, self.placement(view), gives_way=turns.after_its_turn(view)
        ).run()

"""Gandiva (Xiao et al., OSDI 2018).

Jobs start in order of arrival, beside others of their GPU count. When there are more than fit they
take turns, and jobs migrate off overloaded nodes.
"""

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.passes import turns
from mlsched.scheduling.passes.migration import migrate
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.view import View

_DAY_SECONDS = 86400.0


class Gandiva(BasePolicy):
    summary = "in order of arrival and then by turns, beside jobs of equal size, with migration"
    default_placement = "same-size"

    def priority(self, job: Job, view: View) -> Priority:
        """New jobs go first. The others stand in the order in which their turns ended."""
        if not job.attempts:
            return Priority(1.0, {"new": 1.0})
        if (ended := job.attempts[-1].finished_at or job.attempts[-1].suspended_at) is None:
            return Priority(0.0, {"running": 0.0}, {}, turns.next_review(job, view))
        value = _DAY_SECONDS / (2 * _DAY_SECONDS + ended)
        return Priority(value, {"turn": value})

    def plan(self, view: View) -> Plan:
        placement = self.placement(view)
        plan = SchedulingPass(view, placement, gives_way=turns.after_its_turn(view)).run()
        return migrate(view, plan, placement)

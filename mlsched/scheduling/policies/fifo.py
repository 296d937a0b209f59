"""First in, first out. The first job that does not fit holds up all behind it."""

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.view import View


class Fifo(BasePolicy):
    summary = "strictly in order of arrival"

    def priority(self, job: Job, view: View) -> Priority:
        return Priority()  # among equals, the queue puts the older job first

    def plan(self, view: View) -> Plan:
        return SchedulingPass(view, self.placement(view), strict=True).run()

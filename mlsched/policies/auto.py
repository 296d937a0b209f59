"""The default policy: MLF-H priorities, with preemption, one reservation and backfill."""

from mlsched.core.view import View
from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.policies.backfill import Round
from mlsched.policies.mlf_priority import mlf_priority
from mlsched.policies.placement.pack import pack


class Auto:
    def priority(self, job: Job, view: View) -> Priority:
        return mlf_priority(job, view)

    def plan(self, view: View) -> Plan:
        return Round(view, pack).run()

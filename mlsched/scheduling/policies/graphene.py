"""Graphene (Grandl et al., OSDI 2016): the troublesome first, offset by remaining work.

    score = demand x (1 + share of its tasks that others depend on) - eta x remaining work

A large demand is hard to pack later. eta is BALANCE times the mean of the first part over the mean
of the second. It preempts nobody.
"""

from statistics import fmean

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.passes.order import as_listed
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.view import View

#: The best of 0.2, 1 and 5 for mean completion time on the `mlfs` workload.
BALANCE = 5.0
_UNKNOWN_SECONDS = 3600.0


class Graphene(BasePolicy):
    summary = "jobs that are hard to pack or have many dependent tasks first, offset by their work"

    def priority(self, job: Job, view: View) -> Priority:
        spec, remaining = job.spec, view.remaining_seconds(job)
        demand = spec.total_gpus or spec.task_count * (spec.cpus or 1)
        parents = sum(bool(task.children) for task in spec.graph) / spec.task_count
        work = demand * (_UNKNOWN_SECONDS if remaining is None else remaining)
        trouble = demand * (1 + parents)
        return Priority(trouble, {"trouble": trouble}, {"work_seconds": round(work)})

    def plan(self, view: View) -> Plan:
        if not view.explains and view.is_full(view.capacity()):
            return SchedulingPass(view, self.placement(view)).run()  # the order makes no difference
        jobs = [job for job in view.unfinished().values() if job.job_class]
        work = {job.id: job.priority.factors.get("work_seconds") or 0.0 for job in jobs}
        mean_work = fmean(work.values()) if jobs else 0.0
        eta = BALANCE * fmean(job.priority.value for job in jobs) / mean_work if mean_work else 0.0
        jobs.sort(key=lambda job: eta * work[job.id] - job.priority.value)
        return SchedulingPass(view, self.placement(view), order=as_listed(jobs)).run()

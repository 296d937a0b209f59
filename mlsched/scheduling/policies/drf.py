"""Dominant resource fairness (Ghodsi et al., NSDI 2011), between jobs.

The next worker goes to the job that holds the smallest share of its scarcest resource, GPUs or
cores. Jobs of fixed size start smallest first.
"""

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.elastic.pool import Pool, share_by_merit
from mlsched.scheduling.elastic.resizing import Share, resize
from mlsched.scheduling.elastic.sizes import Size, Sizes, needs
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.view import View


def _share(jobs: list[Sizes], pool: Pool) -> list[Size]:
    def merit(sizes: Sizes, size: Size, faster: Size) -> float:
        return -pool.share(size) - pool.share(faster) / 1e6

    return share_by_merit(jobs, pool, merit)


class Drf(BasePolicy):
    summary = "elastic jobs get equal shares of their scarcest resource"
    reads_reports = sizes = True

    def priority(self, job: Job, view: View) -> Priority:
        gpus, cores = needs(job, job.spec.least)
        value = 1 / (gpus or cores)
        return Priority(value, {"smallness": value})

    def share(self, view: View) -> Share:
        return _share

    def plan(self, view: View) -> Plan:
        placement = self.placement(view)
        sized = resize(view, placement, self.share(view))
        return SchedulingPass(view, placement, sized=sized).run()

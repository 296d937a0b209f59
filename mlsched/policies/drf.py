"""Dominant resource fairness (Ghodsi et al., NSDI 2011), between jobs.

The next worker goes to the job that holds the smallest share of its scarcest resource, GPUs or
cores. Jobs of fixed size start smallest first.
"""

from mlsched.core.view import View
from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.policies.base import BasePolicy
from mlsched.policies.elastic.budget import Budget
from mlsched.policies.elastic.greedy import share_by_merit
from mlsched.policies.elastic.resizing import Share, resize
from mlsched.policies.elastic.sizes import Size, Sizes, needs
from mlsched.policies.round import Round


def _share(jobs: list[Sizes], budget: Budget) -> list[Size]:
    def merit(sizes: Sizes, size: Size, faster: Size) -> float:
        return -budget.share(size) - budget.share(faster) / 1e6

    return share_by_merit(jobs, budget, merit)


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
        return Round(view, placement, sized=sized).run()

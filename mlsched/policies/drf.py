"""Dominant resource fairness (Ghodsi et al., NSDI 2011), between jobs.

The next worker goes to the job that holds the smallest share of its scarcest resource: GPUs, or
cores for a job without any. Jobs of fixed size start smallest first.
"""

from functools import partial

from mlsched.core.view import View
from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.policies.base import BasePolicy
from mlsched.policies.elastic.greedy import share_by_merit
from mlsched.policies.elastic.resizing import resize
from mlsched.policies.elastic.sizes import Size, Sizes, units_of
from mlsched.policies.round import Round


def _merit(sizes: Sizes, size: Size, larger: Size) -> float:
    return -size.units - larger.units / 1e6


class Drf(BasePolicy):
    summary = "elastic jobs get equal shares of their scarcest resource"
    reads_reports = sizes = True

    def priority(self, job: Job, view: View) -> Priority:
        value = 1 / units_of(job, job.spec.least)
        return Priority(value, {"smallness": value})

    def plan(self, view: View) -> Plan:
        placement = self.placement(view)
        sized = resize(view, placement, partial(share_by_merit, merit=_merit))
        return Round(view, placement, sized=sized).run()

"""Optimus (Peng et al., EuroSys 2018).

Each job gets its smallest size, in order of arrival. More then goes to whichever job's remaining
time it shortens the most, for its share of GPUs or cores. Speeds come from the fitted model.
"""

from mlsched.core.view import View
from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.policies.base import BasePolicy
from mlsched.policies.elastic.budget import Budget
from mlsched.policies.elastic.greedy import share_by_merit
from mlsched.policies.elastic.resizing import Share, resize
from mlsched.policies.elastic.sizes import Size, Sizes
from mlsched.policies.round import Round


def _share(jobs: list[Sizes], budget: Budget) -> list[Size]:
    def time_saved(sizes: Sizes, size: Size, faster: Size) -> float:
        return (sizes.seconds_left(size) - sizes.seconds_left(faster)) / budget.price(size, faster)

    return share_by_merit(jobs, budget, time_saved)


class Optimus(BasePolicy):
    summary = "elastic jobs grow where that saves the most remaining time"
    reads_reports = sizes = True

    def priority(self, job: Job, view: View) -> Priority:
        return Priority()

    def share(self, view: View) -> Share:
        return _share

    def plan(self, view: View) -> Plan:
        placement = self.placement(view)
        sized = resize(view, placement, self.share(view))
        return Round(view, placement, sized=sized).run()

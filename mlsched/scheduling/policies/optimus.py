"""Optimus (Peng et al., EuroSys 2018).

Each job gets its smallest size, in order of arrival. More then goes to whichever job's remaining
time it shortens the most, for its share of GPUs or cores. Speeds come from the fitted model.
"""

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.elastic.pool import Pool, share_by_merit
from mlsched.scheduling.elastic.resizing import Share, resize
from mlsched.scheduling.elastic.sizes import Size, Sizes
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.view import View


def _share(jobs: list[Sizes], pool: Pool) -> list[Size]:
    def time_saved(sizes: Sizes, size: Size, faster: Size) -> float:
        return (sizes.seconds_left(size) - sizes.seconds_left(faster)) / pool.price(size, faster)

    return share_by_merit(jobs, pool, time_saved)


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
        return SchedulingPass(view, placement, sized=sized).run()

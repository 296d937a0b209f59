"""Tetris (Grandl et al., SIGCOMM 2014): pack well, and favour the least remaining work.

    score = alignment + k / remaining work

Alignment is the product of a worker's demand and the cluster's resources, both as shares of the
whole. k makes the two parts equal on average. A job grows only while workers are well used.
"""

from statistics import fmean

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.elastic.pool import Pool, share_by_merit
from mlsched.scheduling.elastic.resizing import Share, resize
from mlsched.scheduling.elastic.sizes import UNKNOWN_SECONDS, Size, Sizes
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.view import View


class Tetris(BasePolicy):
    summary = "elastic jobs grow by how well they fit, and by how little work they have left"
    reads_reports = sizes = True

    def priority(self, job: Job, view: View) -> Priority:
        remaining = view.remaining_seconds(job)
        seconds = UNKNOWN_SECONDS if remaining is None else remaining
        value = UNKNOWN_SECONDS / (UNKNOWN_SECONDS + seconds * (job.spec.total_gpus or 1))
        return Priority(value, {"shortness": value})

    def share(self, view: View) -> Share:
        def share(jobs: list[Sizes], pool: Pool) -> list[Size]:
            gpus, cores = (count or 1 for count in view.capacity().total)
            alignment = {
                s.job.id: s.job.spec.gpus / gpus + (s.job.spec.cpus or 1) / cores for s in jobs
            }
            k = fmean(alignment.values()) / fmean(1 / sizes.work for sizes in jobs)

            def merit(sizes: Sizes, size: Size, larger: Size) -> float:
                gained = (larger.rate - size.rate) / sizes.smallest.rate
                used = gained * pool.share(sizes.smallest) / pool.price(size, larger)
                return used * (alignment[sizes.job.id] + k / sizes.work)

            return share_by_merit(jobs, pool, merit)

        return share

    def plan(self, view: View) -> Plan:
        placement = self.placement(view)
        return SchedulingPass(
            view, placement, sized=resize(view, placement, self.share(view))
        ).run()

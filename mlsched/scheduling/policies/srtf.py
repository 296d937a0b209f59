"""Shortest remaining time first. Ties keep their earlier order, with arrivals last.

In the simulator it is an oracle that knows the true times. Live it has only estimates, and jobs
of unknown length come last.
"""

import math
from collections.abc import Callable

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.passes.order import as_listed
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.passes.victims import always
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.view import View


class Srtf(BasePolicy):
    summary = "the shortest remaining time first; in the simulator, an oracle"

    def __init__(self, oracle: Callable[[Job], float] | None = None) -> None:
        self._oracle = oracle
        self._line: list[Job] = []

    def _remaining(self, job: Job, view: View) -> float:
        seconds = self._oracle(job) if self._oracle else view.remaining_seconds(job)
        return math.inf if seconds is None else seconds

    def priority(self, job: Job, view: View) -> Priority:
        """For display only: each pass sorts the jobs itself."""
        value = round(1 / (1 + self._remaining(job, view) / 3600), 4)
        return Priority(value, {"shortness": value})

    def plan(self, view: View) -> Plan:
        arrivals = dict(view.unfinished())
        line = [arrivals.pop(job.id) for job in self._line if job.id in arrivals]
        self._line = sorted([*line, *arrivals.values()], key=lambda j: self._remaining(j, view))
        return SchedulingPass(
            view, self.placement(view), order=as_listed(self._line), gives_way=always
        ).run()

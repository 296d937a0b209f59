"""MLF-RL's reward, with the paper's five weights.

The paper's 1 / mean JCT and 1 / traffic become costs, so that each job's part can be counted as
it arises. Both are relative to what an average job would take on an empty cluster.
"""

from statistics import fmean

import numpy as np

from mlsched.learn.policies.agent import Floats
from mlsched.sim.engine import Simulation
from mlsched.sim.results import Finished

JCT, DEADLINE, TRAFFIC, ACCURACY_MET, ACCURACY = 0.5, 0.55, 0.25, 0.15, 0.15
#: The discount per step, and the length of a step as a share of the average job's length.
DISCOUNT, STEP = 0.95, 0.5
_MOST_STEPS = 100_000


class Reward:
    def __init__(self, simulation: Simulation) -> None:
        ideal = simulation.ideal_step_times
        self.seconds = max(1e-3, fmean(sum(each.epoch_seconds) for each in ideal))
        traffic = fmean(sum(each.remote_mb) * len(each.epoch_seconds) / 2000 for each in ideal)
        self._traffic_gb = traffic or float("inf")

    def for_time(self, seconds: float) -> float:
        """The negative reward for one job being unfinished for so long."""
        return -JCT * seconds / self.seconds

    def at_end(self, job: Finished) -> float:
        return (
            DEADLINE * bool(job.deadline_met)
            - TRAFFIC * job.traffic_gb / self._traffic_gb
            + ACCURACY_MET * bool(job.accuracy_met)
            + ACCURACY * (job.accuracy or 0.0)
        )

    def once_placed(self, job: Finished) -> float:
        """The part of a job's reward that depends on its placement."""
        return self.for_time(job.jct - job.wait) - TRAFFIC * job.traffic_gb / self._traffic_gb

    def returns(self, jobs: list[Finished], times: Floats) -> tuple[Floats, Floats]:
        """At each time: the discounted reward to come, and how many jobs are unfinished."""
        arrivals, ends = np.sort([[j.submitted_at, j.finished_at] for j in jobs], axis=0).T
        step = max(STEP * self.seconds / 10, (ends[-1] - arrivals[0]) / _MOST_STEPS)
        grid = np.arange(arrivals[0], ends[-1] + 2 * step, step)
        gains = self.for_time(step) * (
            arrivals.searchsorted(grid, "right") - ends.searchsorted(grid)
        )
        at = grid.searchsorted([job.finished_at for job in jobs], "right") - 1
        np.add.at(gains, at, [self.at_end(job) for job in jobs])
        discount = DISCOUNT ** (step / (STEP * self.seconds))
        for index in reversed(range(len(grid) - 1)):
            gains[index] += discount * gains[index + 1]
        return np.interp(times, grid, gains), arrivals.searchsorted(
            times, "right"
        ) - ends.searchsorted(times)

"""How long jobs last, as a distribution. It is estimated from those that ended and those that run.

Lengths fall in bins that double. A bin's hazard is the chance that a job which reaches it ends in
it. A job that still runs counts as having reached its bin, as in Kaplan and Meier's estimate.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul
from statistics import NormalDist
from typing import NamedTuple

#: The bins' edges, from ten seconds to four months.
EDGES = (0.0, *(10.0 * 2**power for power in range(21)))
BINS = len(EDGES) - 1
_QUARTERS = [a + (b - a) * n / 4 for a, b in pairwise(EDGES) for n in range(4)] + [EDGES[-1]]
#: With no history, a job is taken to be short, and to last about as long again as it has run.
_USUAL = NormalDist(math.log(100), 1.9)
_BEYOND = [1.0, *(1 - _USUAL.cdf(math.log(edge)) for edge in EDGES[1:])]
PRIOR = [1 - after / before for before, after in pairwise(_BEYOND)]


def bin_of(seconds: float) -> int:
    return min(BINS, bisect_right(EDGES, seconds)) - 1


def position_of(seconds: float) -> float:
    """The bin, plus the share of it that has passed, in whole quarters."""
    return (min(4 * BINS, bisect_right(_QUARTERS, seconds)) - 1) / 4


def _seconds_at(position: float) -> float:
    return _QUARTERS[int(4 * position)]


class Counts:
    """By bin: the jobs that ended in it, those that run in it, and how much those have to come."""

    __slots__ = ("__weakref__", "ended", "running", "to_come")

    def __init__(self) -> None:
        self.ended, self.running, self.to_come = [0.0] * BINS, [0.0] * BINS, [0.0] * BINS

    def add_running(self, position: float, weight: float) -> None:
        index = int(position)
        self.running[index] += weight
        self.to_come[index] += weight * (index + 1 - position)

    def hazards(self, expected: Sequence[float], weight: float) -> list[float]:
        """The hazards, with `expected` counting for as much as `weight` jobs in each bin."""
        found, beyond = list(expected), 0.0
        for index in range(BINS - 1, -1, -1):
            ended, running = self.ended[index], self.running[index]
            if beyond := beyond + ended + running:
                at_risk = beyond - self.to_come[index]
                found[index] = (ended + weight * found[index]) / (at_risk + weight)
        return found


class Outlook(NamedTuple):
    """The time that a job still needs."""

    mean_seconds: float
    #: The least time spent for each job finished, if it may be set aside at the best moment. This
    #: is the inverse of Gittins's index, and the best order for jobs that can be preempted.
    trial_seconds: float


class Survival:
    def __init__(self, hazards: Sequence[float]) -> None:
        kept = (max(1e-6, 1 - hazard) for hazard in hazards[:-1])
        #: The chance of lasting beyond each edge.
        self._beyond = [*accumulate(kept, mul, initial=1.0), 0.0]
        self._outlooks: dict[tuple[float, float | None], Outlook] = {}

    def beyond(self, seconds: float) -> float:
        """The chance of lasting longer than this."""
        index = bin_of(seconds)
        share = min(1.0, (seconds - EDGES[index]) / (EDGES[index + 1] - EDGES[index]))
        return self._beyond[index] * (1 - share) + self._beyond[index + 1] * share

    def outlook(self, ran_seconds: float = 0.0, most_seconds: float | None = None) -> Outlook:
        """For a job that has run this long, and will be ended after `most_seconds` more.

        Both count in quarters of a bin, so that a priority does not change every second.
        """
        case = position_of(ran_seconds), most_seconds and position_of(most_seconds)
        if case not in self._outlooks:
            most = math.inf if case[1] is None else _seconds_at(case[1] + 0.25)
            self._outlooks[case] = self._outlook(_seconds_at(case[0]), most)
        return self._outlooks[case]

    def _outlook(self, ran_seconds: float, most: float) -> Outlook:
        if not (alive := self.beyond(ran_seconds)):
            return Outlook(min(most, ran_seconds), min(most, ran_seconds))
        spent, best, time, chance, end = 0.0, math.inf, ran_seconds, alive, ran_seconds + most
        for index in range(bin_of(ran_seconds) + 1, BINS + 1):
            if (edge := EDGES[index]) >= end:
                spent += (chance + self.beyond(end)) / 2 * (end - time)
                break
            after = self._beyond[index]
            spent += (chance + after) / 2 * (edge - time)
            if spent < best * (alive - after):
                best = spent / (alive - after)
            time, chance = edge, after
        return Outlook(spent / alive, min(best, spent / alive))

    def median_seconds(self, ran_seconds: float) -> float:
        """The time within which half of the jobs that have run this long will end."""
        if not (half := self.beyond(ran_seconds) / 2):
            return ran_seconds
        index = next(index for index, chance in enumerate(self._beyond) if chance <= half)
        before, after = self._beyond[index - 1 : index + 1]
        share = (before - half) / (before - after)
        return EDGES[index - 1] + share * (EDGES[index] - EDGES[index - 1]) - ran_seconds

"""The queries of one run, and what became of them. The same live and in simulation."""

import math
from typing import NamedTuple

import numpy as np

from mlsched.serving.tuning.sizes import Sizes


class Traffic(NamedTuple):
    #: Seconds from the start. If None, a query is sent whenever fewer than `at_once` are open.
    arrivals: list[float] | None
    sizes: list[int]
    #: Without arrivals, how many are under way at once.
    at_once: int = 1


def poisson(rate: float, seconds: float, sizes: Sizes, seed: int) -> Traffic:
    """Exponential gaps, stretched alike so that the run has just this rate.

    One seed gives the same pattern at every rate, which takes chance out of comparisons.
    """
    count = max(1, round(rate * seconds))
    ends = np.random.default_rng([seed, 0]).exponential(size=count + 1).cumsum()
    return Traffic((ends[:-1] * seconds / ends[-1]).tolist(), _pick(sizes, count, seed))


def one_by_one(count: int, sizes: Sizes, seed: int) -> Traffic:
    return Traffic(None, _pick(sizes, count, seed))


def _pick(sizes: Sizes, count: int, seed: int) -> list[int]:
    return list(np.random.default_rng([seed, 1]).choice(sizes, count).tolist())


class LoadResult(NamedTuple):
    #: The latency of each answered query, counted from its scheduled arrival.
    latencies: list[float]
    shed: int
    seconds: float
    #: How many failed other than by being shed, and the first such error.
    failed: int = 0
    error: str | None = None
    #: How far behind its schedule the generator sent them, at p95.
    lag_seconds: float = 0.0

    @property
    def sent(self) -> int:
        return len(self.latencies) + self.shed + self.failed

    def percentile(self, rank: float) -> float:
        """A percentile of the answered queries' latencies."""
        return float(np.percentile(self.latencies, rank)) if self.latencies else math.inf

    def missed(self, slo_seconds: float) -> float:
        """The share that came late or not at all."""
        return 1 - sum(latency <= slo_seconds for latency in self.latencies) / self.sent

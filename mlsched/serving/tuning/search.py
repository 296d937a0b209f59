"""DeepRecSys's tuner: climb the batch size, then the threshold, then the batch size again.

A setting's worth is the highest arrival rate at which it holds the target. One such figure is
noisy, so a climb ends only after two worse settings, and the leaders are measured again
side by side.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from mlsched.errors import MlschedError
from mlsched.serving.batcher import NEVER, Setting
from mlsched.serving.latency import doublings
from mlsched.serving.tuning import traffic
from mlsched.serving.tuning.sizes import Sizes
from mlsched.serving.tuning.traffic import LoadResult, Traffic

_MOST_WORSE = 2
#: The short runs that make up one measurement. Finalists get twice as many.
RUNS = 8
_FINALISTS, _CLOSE = 3, 0.8
#: The share of queries that may miss a p95 target.
MISSES = 0.05
#: The share of misses allowed at the reported rate, which leaves a margin for chance.
_SAFE_MISSES = 0.025


class Rig(NamedTuple):
    """A service, live or simulated, and the queries that it is to be tuned for."""

    run: Callable[[Traffic, Setting], LoadResult]
    #: How long a run at some rate is to last.
    seconds: Callable[[float], float]
    sizes: Sizes
    slo_seconds: float
    max_size: int
    cores: int
    splits: bool
    has_accelerator: bool

    @property
    def static(self) -> Setting:
        """The paper's baseline, in which the largest query just fills the cores."""
        return Setting(math.ceil(self.max_size / self.cores))


@dataclass
class Worth:
    #: The p95 of queries that come one at a time. No target below it can be met.
    alone_seconds: float
    rate: float = 0.0


class Staircase:
    """A search for the highest rate that holds. It rises after few misses and falls after many, in
    shrinking steps. Unlike bisection, it recovers from a misleading run and averages many."""

    def __init__(self, rate: float, step: float) -> None:
        self.rate, self._step = rate, step
        self._runs = self._streak = 0
        self._held: bool | None = None
        #: The rates since the first change of direction.
        self._rates: list[float] = []

    def hear(self, missed: float) -> None:
        holds, self._runs = missed <= MISSES, self._runs + 1
        has_turned = self._held is (not holds)
        self._held, self._streak = holds, 0 if has_turned else self._streak + 1
        if has_turned:
            self._step = max(0.6 * self._step, 0.04)
        elif self._streak >= 3:
            self._step = min(1.5 * self._step, 0.7)
        self.rate *= math.exp(self._step * max(-1.5, 1 - missed / MISSES))
        if has_turned or self._rates:
            self._rates.append(self.rate)

    def is_done(self, runs: int) -> bool:
        return (self._runs >= runs and len(self._rates) >= runs / 2) or self._runs >= runs + RUNS

    @property
    def estimate(self) -> float:
        if not self._rates:
            return self.rate if self._held else 0.0
        return statistics.geometric_mean(self._rates[len(self._rates) // 4 :])


class Search:
    def __init__(
        self, rig: Rig, on_measured: Callable[[Setting, Worth], None] | None = None
    ) -> None:
        self._rig, self._on_measured = rig, on_measured
        self.measured: dict[Setting, Worth] = {}

    def _run(self, queries: Traffic, setting: Setting) -> LoadResult:
        result = self._rig.run(queries, setting)
        if result.failed:
            raise MlschedError(f"a trial query failed, so the batch size stays: {result.error}")
        return result

    def _run_at(self, setting: Setting, rate: float, seed: int, longer: int = 1) -> LoadResult:
        seconds = longer * self._rig.seconds(rate)
        return self._run(traffic.poisson(rate, seconds, self._rig.sizes, seed), setting)

    def _missed(self, setting: Setting, result: LoadResult) -> float:
        """The share of misses. A loose target is tightened, or a short run would hide a backlog."""
        steady = 0.1 * result.seconds + 2 * self.measured[setting].alone_seconds
        return result.missed(min(self._rig.slo_seconds, steady))

    def _alone_seconds(self, setting: Setting) -> float:
        """The p95 of queries sent one at a time. A near miss is checked with more queries."""
        slo_seconds, least = self._rig.slo_seconds, math.inf
        for seed, queries in enumerate((8, 40, 120)):
            result = self._run(traffic.one_by_one(queries, self._rig.sizes, seed), setting)
            least = min(least, result.percentile(95)) if seed > 1 else result.percentile(95)
            if result.percentile(50) > 2 * slo_seconds or least <= slo_seconds / (1 if seed else 3):
                break
        return least

    def race(self, settings: Sequence[Setting], runs: int = RUNS) -> None:
        """Measure settings in turns on the same arrivals, so that chance affects all alike."""
        stairs = {}
        for setting in settings:
            if setting not in self.measured:
                self.measured[setting] = Worth(self._alone_seconds(setting))
            if (worth := self.measured[setting]).alone_seconds <= self._rig.slo_seconds:
                known = worth.rate or max(other.rate for other in self.measured.values())
                guess = known or 0.6 * self._rig.cores / worth.alone_seconds
                stairs[setting] = Staircase(guess, 0.1 if worth.rate else 0.2 if known else 0.4)
        for seed in count(runs):
            if not (going := {s: stair for s, stair in stairs.items() if not stair.is_done(runs)}):
                break
            for setting, stair in going.items():
                stair.hear(self._missed(setting, self._run_at(setting, stair.rate, seed)))
        for setting in settings:
            self.measured[setting].rate = stairs[setting].estimate if setting in stairs else 0.0
            if self._on_measured:
                self._on_measured(setting, self.measured[setting])

    def _rank(self, setting: Setting) -> tuple[float, float]:
        if setting not in self.measured:
            self.race([setting])
        return self.measured[setting].rate, -self.measured[setting].alone_seconds

    def _climb(self, line: Sequence[Setting], start: Setting) -> Setting:
        best, position = start, line.index(start)
        self._rank(start)
        for side in (line[position + 1 :], line[:position][::-1]):
            worse = 0
            for setting in side:
                if self._rank(setting) > self._rank(best):
                    best, worse = setting, 0
                else:
                    worse += 1
                is_hopeless = self._rank(setting)[0] < self._rank(best)[0] / 2
                if worse >= _MOST_WORSE or is_hopeless:
                    break
        return best

    def _climb_batch(self, start: Setting) -> Setting:
        batches = {start.batch, *(doublings(self._rig.max_size) if self._rig.splits else ())}
        return self._climb([start._replace(batch=batch) for batch in sorted(batches)], start)

    def _climb_threshold(self, start: Setting) -> Setting:
        """Climb over thresholds at size percentiles, since only the offloaded share matters."""
        shares = np.percentile(self._rig.sizes, (0, 10, 25, 50, 75, 90, 97), method="lower")
        line = [start._replace(threshold=int(size)) for size in sorted({*shares, NEVER})]
        return self._climb(line, line[(len(line) - 1) // 2])

    def best(self, start: Setting) -> Setting:
        found = self._climb_batch(Setting(start.batch))
        if self._rig.has_accelerator:
            self._climb_batch(self._climb_threshold(found))
        self._rank(self._rig.static)
        winner, known = self._final(), set(self.measured)
        # A setting that had bad luck at first may have ended a climb too soon.
        return winner if self._climb_batch(winner) in known else self._final()

    def _final(self) -> Setting:
        ranked = sorted(self.measured, key=self._rank, reverse=True)
        enough = _CLOSE * self.measured[ranked[0]].rate
        finalists = [each for each in ranked[:_FINALISTS] if self.measured[each].rate > enough]
        if len(finalists) > 1:
            self.race(finalists, 2 * RUNS)
        return max(finalists or ranked, key=self._rank)

    def confirm(self, setting: Setting) -> tuple[float, LoadResult] | None:
        """A rate that holds with a margin on a fresh and longer run, and that run's result."""
        rate = 0.75 * self.measured[setting].rate
        for seed in range(100, 106) if rate else ():
            result = self._run_at(setting, rate, seed, longer=RUNS)
            if self._missed(setting, result) <= _SAFE_MISSES:
                return rate, result
            rate *= 0.8
        return None

"""DeepRecSys's tuner: climb the batch size, then the threshold, then the batch size again.

A setting's worth is the highest arrival rate at which it holds the target. One such figure is
noisy, so a climb ends only after two worse settings, and the leaders are measured again.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlsched.errors import MlschedError
from mlsched.serving.lanes import NEVER, Setting
from mlsched.serving.latency import doublings
from mlsched.serving.tuning import traffic
from mlsched.serving.tuning.sizes import Sizes
from mlsched.serving.tuning.traffic import Result, Traffic

_PATIENCE = 2
#: A rate is known once the steps around it have shrunk to this share.
_PRECISION = 0.04
_MOST_RUNS = 12
_FINALISTS, _FINAL_ROUNDS, _CLOSE = 3, 2, 0.8
#: The share of misses allowed at the rate that is reported, which leaves room for chance.
_SAFE_MISSES = 0.02


class Rig(NamedTuple):
    """A service, live or simulated, and the queries that it is to be tuned for."""

    run: Callable[[Traffic, Setting], Result]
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
    rates: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates) if self.rates else 0.0


class Search:
    def __init__(
        self, rig: Rig, on_measured: Callable[[Setting, Worth], None] | None = None
    ) -> None:
        self._rig, self._on_measured = rig, on_measured
        self.measured: dict[Setting, Worth] = {}

    def _run(self, queries: Traffic, setting: Setting) -> Result:
        result = self._rig.run(queries, setting)
        if result.failed:
            raise MlschedError(f"a trial query failed, so nothing was changed: {result.error}")
        return result

    def _run_at(self, setting: Setting, rate: float, seed: int, longer: int = 1) -> Result:
        seconds = longer * self._rig.seconds(rate)
        return self._run(traffic.poisson(rate, seconds, self._rig.sizes, seed), setting)

    def _missed(self, setting: Setting, result: Result) -> float:
        """Under a loose target, a short run would end before a growing queue showed."""
        steady = 0.05 * result.seconds + 2 * self.measured[setting].alone_seconds
        return result.missed(min(self._rig.slo_seconds, steady))

    def _alone_seconds(self, setting: Setting) -> float:
        """A miss is checked with more queries, unless it is by far."""
        slo_seconds, least = self._rig.slo_seconds, math.inf
        for seed, count in enumerate((8, 60, 120)):
            result = self._run(traffic.one_by_one(count, self._rig.sizes, seed), setting)
            least = min(least, result.percentile(95)) if seed > 1 else result.percentile(95)
            if result.percentile(50) > 2 * slo_seconds or least <= slo_seconds / (1 if seed else 3):
                break
        return least

    def _find_rate(self, setting: Setting, guess: float, step: float, seed: int) -> float:
        """Up after a run that holds and down after one that does not, in steps that halve at
        each turn. Unlike bisection, this recovers from a run that misleads."""
        rate, held_before, has_held, streak = guess, None, False, 0
        for _ in range(_MOST_RUNS):
            holds = self._missed(setting, self._run_at(setting, rate, seed)) <= 0.05
            has_held, streak = has_held or holds, streak + 1 if holds == held_before else 0
            if held_before is not None and not streak:
                step /= 2
            elif streak >= 2:
                step = min(2 * step, math.log(2))
            rate, held_before = rate * math.exp(step if holds else -step), holds
            if step <= _PRECISION or rate < guess / 20:
                break
        return rate if has_held else 0.0

    def measure(self, setting: Setting) -> Worth:
        """Once more, if it has been measured before."""
        if setting not in self.measured:
            self.measured[setting] = Worth(self._alone_seconds(setting))
        worth = self.measured[setting]
        if worth.alone_seconds <= self._rig.slo_seconds:
            known = worth.rate or self.measured[self.leader].rate
            guess = known or 0.7 * self._rig.cores / worth.alone_seconds
            step = 0.15 if worth.rate else 0.3
            worth.rates.append(self._find_rate(setting, guess, step, seed=len(worth.rates)))
        if self._on_measured:
            self._on_measured(setting, worth)
        return worth

    def _rank(self, setting: Setting) -> tuple[float, float]:
        worth = self.measured.get(setting) or self.measure(setting)
        return worth.rate, -worth.alone_seconds

    @property
    def leader(self) -> Setting:
        return max(self.measured, key=self._rank)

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
                if worse >= _PATIENCE or is_hopeless:
                    break
        return best

    def _climb_batch(self, start: Setting) -> Setting:
        batches = {start.batch, *(doublings(self._rig.max_size) if self._rig.splits else ())}
        return self._climb([start._replace(batch=batch) for batch in sorted(batches)], start)

    def _climb_threshold(self, start: Setting) -> Setting:
        """Thresholds differ only in the share of queries that they offload."""
        shares = np.percentile(self._rig.sizes, (0, 10, 25, 50, 75, 90, 97), method="lower")
        line = [start._replace(threshold=int(size)) for size in sorted({*shares, NEVER})]
        return self._climb(line, line[(len(line) - 1) // 2])

    def best(self, start: Setting) -> Setting:
        found = self._climb_batch(Setting(start.batch))
        if self._rig.has_accelerator:
            self._climb_batch(self._climb_threshold(found))
        self._rank(self._rig.static)
        ranked = sorted(self.measured, key=self._rank, reverse=True)
        enough = _CLOSE * self.measured[ranked[0]].rate
        finalists = [each for each in ranked[:_FINALISTS] if self.measured[each].rate > enough]
        for _ in range(_FINAL_ROUNDS if len(finalists) > 1 else 0):
            for setting in finalists:
                self.measure(setting)
        return max(finalists or ranked, key=self._rank)

    def confirm(self, setting: Setting) -> tuple[float, Result] | None:
        """A rate that holds on fresh and longer runs, with the last of them."""
        rate, held = 0.9 * self.measured[setting].rate, 0
        for seed in range(100, 100 + _MOST_RUNS if rate else 0):
            result = self._run_at(setting, rate, seed, longer=2)
            if self._missed(setting, result) > _SAFE_MISSES:
                rate, held = 0.88 * rate, 0
            elif (held := held + 1) == 2:
                return rate, result
        return None

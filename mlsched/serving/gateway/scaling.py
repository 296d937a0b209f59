"""How many engines a service wants for its latency, and what rate a plan should provide for."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

#: Latency is judged over this many ticks of a second, and on at least this many queries.
WINDOW, FEWEST = 5, 20
#: An engine is given back only if the others would be busy for less than this share of the time.
SPARE_BELOW = 0.5
#: New plans provide for `HEADROOM` times the rate. A rate has risen or fallen once it passes these
#: multiples of the rate that was planned for.
HEADROOM, RISEN, FALLEN = 1.25, 1.1, 0.6


class Second(NamedTuple):
    #: Infinite for a query that was refused.
    latencies: list[float]
    #: Engines that were busy, on average.
    busy: float


class Scaler:
    def __init__(self, slo_seconds: float, least: int, most: int, cool_down_seconds: float) -> None:
        self.slo_seconds, self._least, self._most = slo_seconds, least, most
        self._cool_down_seconds = cool_down_seconds
        self._window: deque[Second] = deque(maxlen=WINDOW)
        self._engines, self._spare_seconds = least, 0

    def wanted(self, second: Second, engines: int) -> int:
        """The number of engines to ask for. Call it once a second."""
        if engines != self._engines:
            self._engines, self._spare_seconds = engines, 0
            self._window.clear()
        self._window.append(second)
        latencies = [latency for each in self._window for latency in each.latencies]
        late = sum(latency > self.slo_seconds for latency in latencies)
        if len(latencies) >= FEWEST and late > max(2, 0.05 * len(latencies)):
            self._spare_seconds = 0
            return min(self._most, engines + math.ceil(engines / 4))
        busy = sum(each.busy for each in self._window) / len(self._window)
        fits = busy < SPARE_BELOW * (fewer := engines - 1)
        holds = p95(latencies) * engines <= self.slo_seconds * fewer
        self._spare_seconds = self._spare_seconds + 1 if fits and holds else 0
        is_spare = self._spare_seconds >= self._cool_down_seconds
        return max(self._least, fewer if is_spare else engines)


def p95(latencies: list[float]) -> float:
    return float(np.percentile(latencies, 95, method="lower")) if latencies else 0.0


class RateWatch:
    def __init__(self, cool_down_seconds: float) -> None:
        self._cool_down_seconds = cool_down_seconds
        self._window: deque[float] = deque(maxlen=WINDOW)
        #: For how many seconds the rate has been low, and its peak during that time.
        self._lull, self._highest = 0, 0.0

    def wanted(self, latest: float, planned: float, floor: float) -> float:
        """The rate to plan for. Call it once a second, with the `latest` second's rate."""
        self._window.append(latest)
        rate = sum(self._window) / WINDOW
        is_low = rate < FALLEN * planned and len(self._window) == WINDOW
        self._lull, self._highest = (self._lull + 1, max(self._highest, rate)) if is_low else (0, 0)
        # Random arrivals alone rarely stray by four deviations and four requests.
        if rate > RISEN * planned + 4 * (math.sqrt(planned * WINDOW) + 1) / WINDOW:
            return HEADROOM * max(rate, min(list(self._window)[-2:]))
        if self._lull >= self._cool_down_seconds:
            wanted, self._lull, self._highest = max(floor, HEADROOM * self._highest), 0, 0
            return wanted
        return planned

"""What the networks are told about a run, and about the runs that it is compared with.

Differences of the metric are shares of a best value, so nothing depends on its unit. They are then
squashed, so that 0.1% and 100% both register. Changing anything here needs new weights.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlsched.model.progress import Trace
from mlsched.scheduling.predict import schedules
from mlsched.scheduling.predict.traces import MOST_POINTS, Run, Series

Array = NDArray[np.float64]

MOST_PEERS = 12
#: A larger sweep is judged as if only so many runs were still to come.
MOST_TO_COME = 48
#: As shares of the run so far.
_PLACES = (0.1, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_WINDOWS = tuple(pairwise((0, 0.06, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.88, 0.95, 1)))
_SPANS = (0.5, 0.25, 0.125)
_COMPARED = np.array([(0.25, 0.5, 0.75, 0.92), (0.5, 0.75, 1, 1)])
_SUMS, _BESTS, _BENDS = range(3)


class Features(NamedTuple):
    own: list[float]
    #: A row for each peer.
    peers: Array


def _squashed(shares: Array) -> Array:
    return np.arcsinh(np.minimum(4000, np.maximum(-4000, shares / 0.004))) / 4


def _jitter(points: Sequence[float]) -> tuple[float, float]:
    """The median and the largest distance of a point from the middle of its neighbours."""
    triples = zip(points, points[1:], points[2:], strict=False)
    bends = sorted([abs(b - (a + c) / 2) for a, b, c in triples])
    return (bends[len(bends) // 2], bends[-1]) if bends else (0.0, 0.0)


def _own(run: Run, series: Series) -> list[float]:
    points, best, share, count = run.points, run.best, run.share, len(run.points)
    means = [series.mean(start, end) - best for start, end in _WINDOWS]
    bests = [series.best(place) - best for place in _PLACES]
    falls = [series.mean(1 - s, 1 - s / 2) - series.mean(1 - s / 2, 1) for s in _SPANS]
    doublings = -math.log2(share) if share else 1.0
    recent = points[-max(4, count // 4) :]
    jitter, spike = _jitter(recent)
    differences = [
        *means,
        *bests,
        *(points[max(-count, -back)] - best for back in (1, 2, 3)),
        *(points[0] - best, series.best(1) - best, max(recent) - best, min(recent) - best),
        *falls,
        *(fall * doublings * 1.4 / span for fall, span in zip(falls, _SPANS, strict=True)),
        *(4 * jitter, spike, *_jitter(points[count // 2 :]), *_jitter(points[: count // 2 + 2])),
        16 * run.scale if run.limit is None else best - run.limit,
    ]
    extent = max(max(means), 1e-9 * run.scale)
    noise = max(jitter / math.sqrt(len(recent)), 1e-6 * run.scale)
    return [
        *_squashed(np.array(differences) / run.scale).tolist(),
        *(mean / extent for mean in means),
        *_squashed(np.array([*falls, means[-1], means[0] - means[-2]]) / (250 * noise)).tolist(),
        math.log(count) / 3 - 1,
        math.log(min(run.stride, 8)) / 2,
        (points.index(min(points)) + 1) / count,
        *(share is None, share or 0.0, min(doublings, 8) / 3),
        math.log(1.01 - share) / 3 if share else 0.0,
        *(run.is_training, best < 0),
        *_schedule(run),
    ]


def _schedule(run: Run) -> list[float]:
    if not (schedule := run.schedule) or schedule.peak <= 0:
        return [0.0] * 6
    return [
        1.0,
        math.log(schedule.rate / schedule.peak + 1e-4) / 5,
        schedule.rate / schedule.peak,
        min(1.0, schedule.changed_at / (run.step + max(0.0, run.origin))),
        schedule.has_restarted,
        schedules.is_spent(schedule, run.step + run.origin),
    ]


@lru_cache(512)
def _table(trace: Trace) -> Array:
    """After each point: the sum of the points, the best of them, and the sum of their bends."""
    count, points = len(trace.points), np.array(trace.points)
    table = np.zeros((3, MOST_POINTS + 1))
    table[_SUMS, 1 : count + 1] = points.cumsum()
    table[_BESTS, 0], table[_BESTS, 1 : count + 1] = points[0], np.minimum.accumulate(points)
    table[_BENDS, 3 : count + 1] = abs(points[1:-1] - (points[:-2] + points[2:]) / 2).cumsum()
    return table


class _Peers:
    """Traces, read all at once. Arrays have a row for each, and places are shares of its length."""

    def __init__(self, run: Run, traces: Sequence[Trace]) -> None:
        facts = [(len(t.points), run.place_in(t), t.best, t.is_complete) for t in traces]
        self._counts: Array
        self._counts, self.place, self.final, self.is_complete = np.array(facts).T[:, :, None]
        self.here = np.minimum(1, self.place)
        self._tables = np.concatenate([_table(trace) for trace in traces], axis=1)
        self._columns = np.arange(self._tables.shape[1], dtype=float)
        self._firsts = self._columns[:: MOST_POINTS + 1, None]

    def _read(self, row: int, places: Array) -> Array:
        columns = self._firsts + places * self._counts
        return np.asarray(np.interp(columns, self._columns, self._tables[row]))

    def best(self, places: Array) -> Array:
        return self._read(_BESTS, places)

    def mean(self, starts: Array, ends: Array, row: int = _SUMS) -> Array:
        return (self._read(row, ends) - self._read(row, starts)) / ((ends - starts) * self._counts)


def _beside(run: Run, series: Series, peers: _Peers, scale: float, leader: float) -> Array:
    """How each peer compared with the run at this stage, and what became of it."""
    here, ahead = peers.here, 1 / run.share if run.share else 3.0
    mine = np.array([series.mean(start, end) for start, end in _COMPARED.T.tolist()])
    theirs = peers.mean(here * _COMPARED[0], here * _COMPARED[1])
    later = np.minimum(1, here * [1, ahead**0.2, ahead**0.5, ahead])
    bests, end = peers.best(later), later[:, 3:]
    best, level, gaps = bests[:, :1], theirs[:, 2:3], mine - theirs
    to_come, pace = level - peers.mean(0.85 * end, end), theirs[:, :2] - theirs[:, 1:3]
    jitter = 4 * peers.mean(here / 2, here, _BENDS)
    against = (gaps, series.best(1) - best, run.best - peers.final, peers.final - leader)
    alone = (pace, theirs[:, 3:] - best, jitter, best - bests[:, 1:], to_come)
    # A gap means little beside a peer that had far to go, was falling fast, or was noisy.
    yardsticks = abs(np.hstack([to_come, pace[:, 1:], jitter])) + 0.002 * scale
    shares = (
        np.hstack([*against, gaps[:, 3:] + peers.final - leader]) / scale,
        np.hstack(alone) / np.maximum(abs(best), 0.02 * scale),
        gaps[:, 3:] / yardsticks / 50,
    )
    reach = np.maximum(-1, np.minimum(1, -np.log(peers.place) / math.log(ahead + 0.01)))
    covered = np.minimum(1, (1 / here - 1) / (ahead - 0.99))
    return np.hstack([_squashed(np.hstack(shares)), reach, covered, peers.is_complete])


def of_a_run(run: Run, earlier: Sequence[Trace]) -> Features:
    """`earlier` has the family's runs, oldest first."""
    series, rows = Series(run.points), np.zeros(0)
    if further := [trace for trace in earlier if run.place_in(trace) < 1][-MOST_PEERS:]:
        recency = 1 / np.arange(len(further), 0, -1)[:, None]
        rows = np.hstack([_beside(run, series, _Peers(run, further), run.scale, run.best), recency])
    counts = (len(further), min(len(earlier) - len(further), MOST_PEERS))
    return Features([*_own(run, series), *(math.log1p(count) / 2 for count in counts)], rows)


def of_a_sweep(run: Run, others: Sequence[Trace], to_come: int) -> Features:
    """`to_come` counts the sweep's runs that have yet to get as far as this one."""
    series, leader = Series(run.points), min(others, key=lambda trace: trace.best)
    scale, level = abs(leader.best) or run.scale, series.mean(0.75, 1)
    reached = [trace for trace in others if run.place_in(trace) < 1.1 or trace is leader]
    peers = _Peers(run, reached)
    levels, finals = peers.mean(0.75 * peers.here, peers.here)[:, 0], peers.final[:, 0]
    # Half are those that did best in the end, and the rest those that did best up to here.
    by_level = levels.argsort(kind="stable").tolist()
    by_final = finals.argsort(kind="stable").tolist()
    shown = list(dict.fromkeys(by_final[: MOST_PEERS // 2] + by_level))[:MOST_PEERS]
    rows = _beside(run, series, peers, scale, leader.best)[shown]
    quartiles = levels[[by_level[len(reached) * quarter // 4] for quarter in range(3)]]
    gaps = np.array([run.best - leader.best, *(level - quartiles), quartiles[2] - quartiles[0]])
    better, went_on = int((levels < level).sum()), peers.place[:, 0] < 0.5
    counts = (better, len(reached), len(others) - len(reached), min(to_come, MOST_TO_COME))
    own = [
        *_own(run, series),
        *_squashed(gaps / scale).tolist(),
        *(math.log1p(count) / 2 for count in counts),
        better / len(reached),
        *_stability(levels[went_on], finals[went_on] / scale),
    ]
    return Features(own, rows)


def _stability(levels: Array, finals: Array) -> tuple[float, float]:
    """Whether the order at this stage lasted among the runs that went on, and on how many pairs.

    As in PASHA (Bohdal et al., ICLR 2023), runs that end nearly level count as tied.
    """
    is_worse = finals[:, None] > finals + 0.01
    pairs, lasted = int(is_worse.sum()), int((is_worse & (levels[:, None] > levels)).sum())
    return (2 * lasted - pairs) / (pairs + 1), math.log1p(pairs) / 2

"""Jobs' curves for the dashboard's charts: read from their reports, and thinned for drawing."""

import math
import threading
import time
from array import array
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from mlsched.api import output
from mlsched.api.session import Session
from mlsched.model.job import Job

_MOST_NAMES, _MOST_RUNS, _CACHED_JOBS = 32, 8, 100
#: A long curve that still grows is read less often, so that it takes at most this share of time.
_BUSY_SHARE = 0.02


class Series(NamedTuple):
    steps: Sequence[float]
    #: NaN stands for any value that is not finite.
    values: Sequence[float]


class _Entry(NamedTuple):
    version: object
    stale_at: float
    by_name: dict[str, Series]


class CurveCache:
    """It is shared by all logins, so callers must check that theirs may read the job's output."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, float], _Entry] = {}
        self._lock = threading.Lock()

    def read(self, session: Session, job: Job, nodes_up: Container[str]) -> dict[str, Series]:
        tasks = [task for attempt in job.attempts for task in attempt.tasks]
        version = [(t.metrics_offset, t.outcome, t.allocation.node in nodes_up) for t in tasks]
        key, began = (job.id, job.submitted_at), time.monotonic()
        entry = self._entries.get(key)
        if not entry or (entry.version != version and began >= entry.stale_at):
            by_name = _by_name(output.read_metrics(session, job, lambda note: None, nodes_up))
            rest_seconds = min(30, (time.monotonic() - began) / _BUSY_SHARE)
            entry = _Entry(version, began + rest_seconds, by_name)
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = entry
            if len(self._entries) > _CACHED_JOBS:
                del self._entries[next(iter(self._entries))]
        return entry.by_name


def _by_name(points: Iterable[dict[str, Any]]) -> dict[str, Series]:
    found = defaultdict[str, tuple[Any, Any]](lambda: (array("d"), array("d")))
    for point in points:
        step = point.pop("step")
        del point["time"]
        for name, value in point.items():
            if name in found or len(found) < _MOST_NAMES:
                found[name][0].append(step)
                found[name][1].append(math.nan if value is None else value)
    return {name: Series(*columns) for name, columns in found.items()}


def _thinned(values: Sequence[float], places: range, most: int) -> list[int]:
    """The ends, and of each stretch between them its lowest, its highest and its first NaN."""
    if len(places) <= most:
        return list(places)
    kept, size = {places[0], places[-1]}, math.ceil(2 * len(places) / most)
    for start in range(0, len(places), size):
        stretch = places[start : start + size]
        if finite := [place for place in stretch if values[place] == values[place]]:
            kept |= {min(finite, key=values.__getitem__), max(finite, key=values.__getitem__)}
        if len(finite) < len(stretch):
            kept.add(next(place for place in stretch if values[place] != values[place]))
    return sorted(kept)


def lines(name: str, series: Series, span: tuple[float, float], most: int) -> list[dict[str, Any]]:
    """One line for each run of rising steps, as a restart or a fold begins a new one."""
    steps, values = series
    starts = [place for place in range(1, len(steps)) if steps[place] < steps[place - 1]]
    runs, found = list(pairwise([0, *starts, len(steps)])), []
    for number, (start, end) in list(enumerate(runs, start=1))[-_MOST_RUNS:]:
        inside = [place for place in range(start, end) if span[0] <= steps[place] <= span[1]]
        places = range(inside[0], inside[-1] + 1) if inside else range(0)
        points = [(steps[place], values[place]) for place in _thinned(values, places, most)]
        label = f"{name}, run {number}" if starts else name
        found.append({"name": label, "points": points})
    return found


def latest(name: str, series: Series) -> dict[str, Any]:
    """The last value, and the steps at which any were not finite. JSON gives NaN as null."""
    broken = [step for step, value in zip(*series, strict=True) if value != value]
    return {
        "name": name,
        "value": series.values[-1],
        "step": series.steps[-1],
        "broken": {"count": len(broken), "first": broken[0], "last": broken[-1]}
        if broken
        else None,
    }

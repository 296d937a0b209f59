"""Thinning a task's points, so that their size grows only with the log of their number."""

import math
from collections.abc import Callable

from .marks import Values

#: Points with the same names are all kept up to here...
KEPT_IN_FULL = 10_000
#: ...and then the gap between kept ones doubles after every so many.
KEPT_PER_DOUBLING = 2000
_LONGEST_GAP_SECONDS = 60.0
_MAX_SERIES = 32


class _Series:
    def __init__(self, watched: list[str]) -> None:
        self.seen = self.kept = 0
        self.kept_at = 0.0
        #: By name and sign: the lowest `sign * value` so far, which gives minimum and maximum.
        self.records = {(name, sign): math.inf for name in watched for sign in (1, -1)}
        #: Skipped points with their sequence numbers: the latest, and any that set a record.
        self.waiting: dict[object, tuple[int, Values]] = {}


class Thinner:
    """The last point is always kept, and so are the lowest and the highest of a watched name."""

    def __init__(self, is_watched: Callable[[str], bool]) -> None:
        self._is_watched = is_watched
        self._series: dict[tuple[str, ...], _Series] = {}
        self._count = 0

    def add(self, point: Values, names: tuple[str, ...]) -> list[Values]:
        """Take a point, and return the points that should be written."""
        if names not in self._series and len(self._series) >= _MAX_SERIES:
            names = ()
        series = self._series.get(names)
        series = series or self._series.setdefault(
            names, _Series(list(filter(self._is_watched, names)))
        )
        series.seen += 1
        self._count += 1
        series.waiting[None] = entry = (self._count, point)
        for (name, sign), record in series.records.items():
            if sign * point[name] < record and point[name] not in (0, -1, math.inf, -math.inf):
                series.records[name, sign], series.waiting[name, sign] = sign * point[name], entry
        gap = 1 << max(0, (series.kept - KEPT_IN_FULL) // KEPT_PER_DOUBLING + 1)
        if series.seen % gap and point["time"] - series.kept_at < _LONGEST_GAP_SECONDS:
            return []
        series.kept, series.kept_at = series.kept + 1, point["time"]
        return _take([series])

    def release(self) -> list[Values]:
        return _take(list(self._series.values()))


def _take(series: list[_Series]) -> list[Values]:
    points = dict(entry for each in series for entry in each.waiting.values())
    for each in series:
        each.waiting.clear()
    return [points[place] for place in sorted(points)]

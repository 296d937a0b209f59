"""Dropping duplicate values when every rank of a job prints into the same log."""

import math
import re

from .marks import Values
from .positions import Position

_TAG = re.compile(
    r"[\[(](?:default|gpu|worker|proc)[ _:=]?(\d+)[\])/]|\[\d+,(\d+)\]<std"
    r"|(?<![a-z])(?<!mean.)rank[ _:=]*(\d+)(?![.\d])",
    re.IGNORECASE,
)
#: The followed rank counts as gone once another has printed this many lines since its last.
_SILENT_LINES = 3
#: A step that is printed more often than this is stuck, and not just repeated by each rank.
_MOST_RANKS = 64
_MOST_KINDS = 64


def rank_of(line: str) -> str | None:
    tag = _TAG.search(line.lower().partition("loss")[0][:120])
    return next(filter(None, tag.groups())) if tag else None


def _is_measured(values: Values) -> bool:
    """Whether a value is real. Pipeline stages that have no loss print 0, -1 or NaN."""
    return any(math.isfinite(value) and value not in (0, -1) for value in values.values())


class _Sighting:
    def __init__(self, key: object, is_measured: bool) -> None:
        self.key, self.is_measured, self.count = key, is_measured, 1


class _Duplicates:
    """Drops the ranks' duplicates among lines that have the same metric names."""

    def __init__(self) -> None:
        self._followed: str | None = None
        self._has_measured = False
        self._unheard: dict[str, int] = {}
        #: The latest steps, or where the lines have none the latest values; oldest first.
        self._recent: list[_Sighting] = []

    def follows(self, rank: str, is_measured: bool) -> bool:
        lines = self._unheard[rank] = self._unheard.get(rank, 0) + 1
        takes_over = is_measured and not self._has_measured
        if self._followed not in (None, rank) and not takes_over and lines < _SILENT_LINES:
            return False
        self._followed, self._unheard = rank, {}
        self._has_measured |= is_measured
        return True

    def _see(self, key: object, is_measured: bool) -> bool:
        self._recent = [*self._recent[-2:], _Sighting(key, is_measured)]
        return True

    def is_new_step(self, key: object, is_measured: bool) -> bool:
        ranks = max((each.count for each in self._recent), default=1)
        # A slow rank may give a step after a quick one has given the next.
        late = [each for each in self._recent[-2:-1] if each.count < ranks]
        seen = next((each for each in [*self._recent[-1:], *late] if each.key == key), None)
        if not seen:
            return self._see(key, is_measured)
        seen.count += 1
        was_measured, seen.is_measured = seen.is_measured, seen.is_measured or is_measured
        is_stuck = seen.count > max(
            _MOST_RANKS, self._recent[0].count * (seen is not self._recent[0])
        )
        return is_stuck or (is_measured and not was_measured)

    def is_new_value(self, key: object) -> bool:
        """Whether a value is new. Ranks repeat each value equally often; a flat loss does not."""
        if not self._recent or self._recent[-1].key != key:
            return self._see(key, True)
        *earlier, latest = self._recent
        latest.count += 1
        is_regular = len(earlier) == 2 and earlier[0].count == earlier[1].count
        return not is_regular or (latest.count - 1) % earlier[0].count == 0


class Ranks:
    def __init__(self) -> None:
        self._kinds: dict[tuple[str, ...], _Duplicates] = {}

    def is_news(self, rank: str | None, values: Values, position: Position, is_bar: bool) -> bool:
        names = tuple(values)
        if names not in self._kinds and len(self._kinds) >= _MOST_KINDS:
            return True
        duplicates = self._kinds.get(names) or self._kinds.setdefault(names, _Duplicates())
        if rank is not None:
            return duplicates.follows(rank, _is_measured(values))
        if is_bar:
            return True
        if position.step is not None and (position.named or position.epoch is not None):
            return duplicates.is_new_step((position.epoch, position.step), _is_measured(values))
        if position.epoch is not None:  # the batches of an epoch differ in their values
            return duplicates.is_new_step((position.epoch, repr(values)), _is_measured(values))
        return duplicates.is_new_value((position.step, repr(values)))

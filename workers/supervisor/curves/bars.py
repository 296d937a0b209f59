"""Picking the new values from a progress bar, which repeats its last ones at each redraw."""

import math

from .line_formats import HELD_OUT
from .marks import Values

#: The first changes show how often a value is measured. Later, rounding hides some.
_FIRST_CHANGES = 8


class _Shown:
    def __init__(self) -> None:
        self.value: float | None = None
        self.changes = 0
        #: In the bar's steps: when the value was last new, and how often it is measured.
        self.news_at = self.interval = 0.0

    def is_news(self, value: float, now: float, is_held_out: bool) -> bool:
        gap = now - self.news_at
        if repr(value) != repr(self.value):
            if 0 < self.changes < _FIRST_CHANGES:
                self.interval = max(self.interval, gap)
            self.changes += 1
        elif not math.isfinite(value):
            if is_held_out or not gap:
                return False
        # An unchanged value counts as new once it must have been measured again.
        elif self.changes < _FIRST_CHANGES or not 0 < self.interval <= gap:
            return False
        self.value, self.news_at = value, now
        return True


class BarValues:
    def __init__(self) -> None:
        self._shown: dict[str, _Shown] = {}
        #: The bar's latest count, and the steps of all bars so far.
        self._count = self._steps = 0.0

    def news(self, values: Values, count: float | None) -> Values:
        if count is not None:
            self._steps += count - self._count if count >= self._count else count + 1
            self._count = count
        return {
            name: value
            for name, value in values.items()
            if self._shown.setdefault(name, _Shown()).is_news(
                value, self._steps, name.startswith(HELD_OUT)
            )
        }

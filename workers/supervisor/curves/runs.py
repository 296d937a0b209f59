"""Signs that a job is not one run of training: folds, phases, and a learning rate search."""

import math
import re
from collections import deque
from itertools import pairwise

_PART = re.compile(
    r"(?<![a-z_-])(fold|trial|repeat|seed|run|phase|stage|split)[ :#\[_]*(=\s*)?(\d{1,9})(?![.\d])"
    r"(?:\s*(?:/|of)\s*(\d{1,9}))?",
    re.IGNORECASE,
)
_ALWAYS_SEVERAL = ("fold", "repeat")
_SEARCH = re.compile(
    r"(?<![a-z])(?:lr|learning.rate)[ _-]?(?:find|search|range|sweep|scan|test)|range test"
    r"|find\w* (?:the )?(?:best |optimal )?(?:initial )?(?:lr|learning.rate)\b",
    re.IGNORECASE,
)
#: A line without one of these cannot announce a part or a search.
CUES = b"fold trial repeat seed run phase stage split find search range".split()
#: A learning rate that has grown this many times over, by equal factors, is a search.
_SEARCHED_GROWTH = 30.0
_RECENT = 5


class Parts:
    """Follows lines such as `Fold 2/5`, which divide a job into several runs."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        #: The kinds of part that have been named since the last point.
        self._unsettled: set[str] = set()
        self.are_several = self._has_changed = False

    def read(self, line: str, has_values: bool) -> None:
        for word, is_setting, number, count in _PART.findall(line):
            word, number = word.lower(), int(number)
            if is_setting and not has_values and word != "fold":
                continue
            is_first_of_many = word in _ALWAYS_SEVERAL and number <= 1 and not is_setting
            # Each rank may name a seed or a stage of its own, before any of them trains.
            has_changed = self._numbers.get(word, number) != number and word not in self._unsettled
            self._numbers[word] = number
            self._unsettled.add(word)
            self._has_changed |= has_changed
            self.are_several |= has_changed or is_first_of_many or int(count or 0) > 1

    def take_change(self) -> bool:
        """Return whether another part has begun since the last call."""
        changed, self._has_changed = self._has_changed, False
        self._unsettled.clear()
        return changed


class RateSearch:
    """Detects a range test, which raises the learning rate until the loss blows up."""

    def __init__(self) -> None:
        self._is_announced = False
        self._rates: list[float] = []
        self._form: tuple[str, ...] | None = None
        self._is_named = self._was_on_the_line = False

    @property
    def is_on(self) -> bool:
        return self._form is not None

    def read_heading(self, line: str) -> None:
        if _SEARCH.search(line):  # with a number or a setting, it is about a search that is over
            self._is_announced = not re.search(r"[=\d]|skip|done|finish|false", line, re.IGNORECASE)

    def has_ended(self, line: str, form: tuple[str, ...], rate: float | None) -> bool:
        """Take a training line, and return whether it is the first one after a search."""
        is_named = bool(_SEARCH.search(line))
        has_fallen = bool(rate and self._rates and rate < self._rates[-1] / 3)
        has_changed = form != self._form or has_fallen or self._was_on_the_line
        ended, self._was_on_the_line = self.is_on and has_changed and not is_named, is_named
        is_growing = self._grows(rate)
        if ended or not (self._is_named or is_growing):
            self._form, self._is_named = None, False
        if is_named or self._is_announced or is_growing:
            self._form, self._is_named = form, self._is_named or is_named or self._is_announced
        self._is_announced = False
        return ended

    def end(self) -> bool:
        was_on, self._form, self._is_named = self.is_on, None, False
        return was_on

    def _grows(self, rate: float | None) -> bool:
        if not (rate and 0 < rate < math.inf):
            return False
        rates = self._rates
        rise = math.log(rate / rates[-1]) if rates else 0.0
        usual = math.log(rates[-1] / rates[0]) / (len(rates) - 1) if len(rates) > 1 else rise
        is_even = rise > 0.02 and abs(rise - usual) < 0.3 * usual and len(rates) < 10_000
        if not is_even:
            rates.clear()
        rates.append(rate)
        return len(rates) >= _RECENT and rate >= _SEARCHED_GROWTH * rates[0]


class Level:
    """Where a run's loss began and where it is now, by which a fresh model is recognised."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._recent: deque[float] = deque(maxlen=_RECENT + 3)

    def add(self, value: float | None) -> None:
        if value is not None and math.isfinite(value) and value not in (0, -1):
            self._first = value if self._first is None else self._first
            self._recent.append(value)

    def _way_back(self, value: float, recent: list[float]) -> float:
        """Scale a loss to 0 at the recent level and 1 at the first. 0 if those two are close."""
        if self._first is None or not recent:
            return 0.0
        level = sorted(recent)[len(recent) // 2]
        fall = self._first - level
        return (value - level) / fall if abs(fall) > 0.1 * abs(self._first) else 0.0

    def is_fresh(self, value: float | None) -> bool:
        return value is not None and self._way_back(value, list(self._recent)[-3:]) > 0.6

    def has_started_over(self) -> bool:
        """Whether a settled loss has jumped back to its first level, and is falling again."""
        if len(values := list(self._recent)) < _RECENT + 3:
            return False
        ways = [self._way_back(value, values[:_RECENT]) for value in values]
        settled, after = ways[:_RECENT], ways[_RECENT:]
        return (
            0.8 < after[0] < 1.2
            and after[-1] > 0.3
            and all(a > b for a, b in pairwise(after))
            and max(settled) - min(settled) < 0.2
        )

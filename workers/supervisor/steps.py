"""Where in its run a script says that it is, turned into one step that only grows."""

import re
from typing import NamedTuple

from .phrases import number

_MARK = r"['\"]?\s*[:=#]?\s*['\"]?\[?\s*"
_WHOLE = r"(\d{1,3}(?:,\d{3})+(?!\d)|\d{1,15})(?!\.?\d)"
_STEP = re.compile(
    r"(?<![\w/])(?<!per )"
    r"(?:(?:(?:global|train)[_ "
    r"/])?(?:steps?|iter(?:ation)?|batch_idx|num_updates)|batch(?!=\d+(?![\d/])))"
    rf"{_MARK}{_WHOLE}(?:\s*(?:/|of)\s*(\d{{1,15}}))?",
    re.IGNORECASE,
)
_EPOCH = re.compile(rf"(?<!\w)(?:epoch|ep)(?:\(\w+\))?{_MARK}(\d{{1,15}}(?:\.\d+)?)", re.IGNORECASE)
#: The count of a progress bar, of Keras's lines, or `[640/60000`.
_FRACTION = re.compile(r"(?:^|\||\[)\s*(\d{1,15})/\s*(\d{1,15})(?![\w/])")


class Position(NamedTuple):
    epoch: float | None = None
    step: float | None = None
    total: float | None = None
    #: Whether the line calls it a step. Otherwise it is a bare count, which might be of anything.
    named: bool = False


def read_position(line: str) -> Position:
    epoch = _EPOCH.search(line)
    count = named = _STEP.search(line)
    if not named:
        fractions = (
            f for f in _FRACTION.finditer(line) if not (epoch and f.start(1) == epoch.start(1))
        )
        count = [None, *fractions][-1]
    return Position(
        epoch=float(epoch[1]) if epoch else None,
        step=number(count[1]) if count else None,
        total=float(count[2]) if count and count[2] else None,
        named=bool(named),
    )


class StepCounter:
    """Counts on across epochs, where a script's own step starts again with each."""

    def __init__(self, earlier_step: float) -> None:
        #: Where the attempt before this one got to.
        self._earlier_step = earlier_step
        self._base = 0.0
        self._last: tuple[Position, list[str]] | None = None
        self.step: float | None = None

    def advance(self, now: Position, names: list[str], is_bar: bool) -> float:
        step = now.step or 0.0
        if self._last:
            before, names_before = self._last
            last = before.step or 0.0
            whole_again = step == now.total and names == names_before and not is_bar
            if step < last or (step == last and (now.epoch != before.epoch or whole_again)):
                self._base += before.total or last + (step == 0)
        elif now.total and now.epoch and self._earlier_step >= now.total:
            self._base = max(0, int(now.epoch) - 1) * now.total  # it resumes in a later epoch
        self._last, self.step = (now, names), self._base + step
        return self.step

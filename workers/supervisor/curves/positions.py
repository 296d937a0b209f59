"""Reading the step and the epoch from one line of output."""

import re
from typing import NamedTuple

from .line_formats import number

_MARK = r"['\"]?\s*[:=#]?\s*['\"]?\[?\s*"
_WHOLE = r"(\d{1,3}(?:,\d{3})+(?!\d)|\d{1,15})(?!\.?\d)"
_STEP = re.compile(
    r"(?<![\w/])(?<!per )"
    r"(?:(?:(?:global|train)[_ "
    r"/])?(?:steps?|iter(?:ation)?|batch_idx|num_updates)|batch(?!=\d+(?![\d/])))"
    rf"{_MARK}{_WHOLE}(?:\s*(?:/|of)\s*(\d{{1,15}}))?",
    re.IGNORECASE,
)
_EPOCH = re.compile(
    rf"(?<!\w)(?:epoch|ep)(?:\(\w+\))?{_MARK}(\d{{1,15}}(?:\.\d+)?)(?:\s*(?:/|of)\s*(\d{{1,9}}))?",
    re.IGNORECASE,
)
#: The count of a progress bar, of Keras's lines, or `[640/60000`.
_FRACTION = re.compile(r"(?:^|\||\[)\s*(\d{1,15})/\s*(\d{1,15})(?![\w/])")
_BAR = re.compile(r"%\|[^|]{0,300}\|\s*(\d{1,15})/(\d{1,15})(?![\w/])")


class Position(NamedTuple):
    epoch: float | None = None
    step: float | None = None
    total: float | None = None
    #: Whether the line calls it a step. Otherwise it is a bare count, which might be of anything.
    named: bool = False
    #: How many epochs there will be.
    epochs: float | None = None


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
        epochs=float(epoch[2]) if epoch and epoch[2] else None,
    )


def read_bar(line: str) -> Position | None:
    """The count of a tqdm bar, whatever else is on its line."""
    count = _BAR.search(line)
    return Position(step=float(count[1]), total=float(count[2])) if count else None

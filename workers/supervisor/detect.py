"""Finding a loss in what an unmodified script prints."""

import math
import re

from . import phrases
from .phrases import SPLIT_WORD, SPLITS, Values
from .steps import Position, StepCounter, read_position

_HELD_OUT = tuple({prefix for prefix in SPLITS.values() if prefix})
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Detector:
    """Reads lines in order, since many say only part of where the run is."""

    def __init__(self, metric: str, pattern: str | None, earlier_step: float = 0) -> None:
        self._metric = metric
        self._pattern = re.compile(pattern) if pattern else None
        own = [w for w in phrases.words(metric) if w not in SPLITS] or phrases.words(metric)
        self._wanted = {"loss", "_".join(own)}
        #: A line without one of these, in lower case, is not worth parsing.
        self.cues = () if pattern else (b"loss", b"epoch", b"%|", b"test", b"val", own[0].encode())
        self._steps = StepCounter(earlier_step)
        self._epoch: float | None = None
        self._heading = ""
        self._bar_step: float | None = None
        self._on_bar: dict[str, object] = {}
        self._validating: Values | None = None

    def read(self, line: str, redrawn: bool = False) -> list[Values]:
        """The points that the line completes, with `step` and `epoch` where known."""
        line = _ESCAPES.sub("", line) if self._pattern else phrases.tidy(line)
        position, is_bar = read_position(phrases.squeeze(line)), redrawn or "%|" in line
        if self._pattern:
            values, position = self._match(self._pattern, line, position)
            averages = values
        else:
            positioned = position.step is not None or position.epoch is not None
            values, averages = phrases.find(line, self._wanted, positioned, self._heading)
            self._note_context(line, position, is_bar, bool(values))
        if position.epoch is not None:
            self._epoch = position.epoch
        if (
            values
            and position.total
            and not position.named
            and all(n.startswith(_HELD_OUT) for n in values)
            and SPLIT_WORD.search(line)
        ):
            # One batch of a validation pass. Only the pass's last word counts.
            self._validating = self._place(averages, Position(), line, is_bar)
            return self.finish() if position.step == position.total and not redrawn else []
        values = self._news(values, position) if is_bar else values
        return [*self.finish(), self._place(values, position, line, is_bar)] if values else []

    def finish(self) -> list[Values]:
        held, self._validating = self._validating, None
        return [held] if held else []

    def _note_context(self, line: str, position: Position, is_bar: bool, has_values: bool) -> None:
        heading = re.fullmatch(r"\s*(\w+)(?: \w+)?:\s*", line)
        self._heading = SPLITS.get(heading[1].lower(), "") if heading else ""
        if is_bar and not has_values:
            self._bar_step = position.step

    def _news(self, values: Values, position: Position) -> Values:
        """A bar shows its last values again at each redraw. Only a change is news."""
        # A training loss that is still NaN a step later is news too.
        marks = {
            name: value
            if math.isfinite(value)
            else name.startswith(_HELD_OUT) or ("nan", position.step)
            for name, value in values.items()
        }
        changed = {name: values[name] for name in values if self._on_bar.get(name) != marks[name]}
        self._on_bar.update(marks)
        return changed

    def _place(self, values: Values, position: Position, line: str, is_bar: bool) -> Values:
        values, names = dict(values), sorted(values)
        # Hugging Face prints a dictionary with a fractional epoch, and its step only on its bar.
        is_dictionary = "'epoch':" in line
        if position.step is not None:
            values["step"] = self._steps.advance(
                position._replace(epoch=self._epoch), names, is_bar
            )
        elif is_dictionary and self._bar_step and not all(n.startswith(_HELD_OUT) for n in names):
            values["step"] = self._steps.step = max(self._bar_step, self._steps.step or 0)
        elif self._steps.step is not None:
            values["step"] = self._steps.step
        elif position.epoch is not None and position.epoch.is_integer() and not is_dictionary:
            values["step"] = position.epoch
        if self._epoch is not None:
            values["epoch"] = self._epoch
        return values

    def _match(
        self, pattern: re.Pattern[str], line: str, position: Position
    ) -> tuple[Values, Position]:
        names = {index: name for name, index in pattern.groupindex.items()}
        match, values = pattern.search(line), Values()
        for index, text in enumerate(match.groups() if match else (), start=1):
            if text and (number := re.match(rf"\s*{phrases.VALUE}", text, re.IGNORECASE)):
                values.setdefault(names.get(index, self._metric), phrases.number(number["value"]))
        if math.isfinite(step := values.pop("step", math.nan)):
            position = Position(position.epoch, step, named=True)
        if math.isfinite(epoch := values.pop("epoch", math.nan)):
            position = position._replace(epoch=epoch)
        if len(pattern.groupindex.keys() - {"step", "epoch"}) == len(values) == 1:
            ((name, value),) = values.items()
            values = {name if self._metric in name else self._metric: value}
        return values, position

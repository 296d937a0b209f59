"""Finding a loss in what an unmodified script prints."""

import math
import re

from . import columns, line_formats, marks, runs
from .bars import BarValues
from .line_formats import HELD_OUT, SPLIT_WORD, SPLITS, Found
from .marks import DoubtCode, Values
from .positions import Position, read_bar, read_position
from .ranks import Ranks, rank_of
from .series import Series
from .timeline import Timeline

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_CUES = (
    *(b"loss", b"epoch", b"%|", b"test", b"val", b"]\t", b"learn:"),
    *runs.CUES,
    *line_formats.RATE_CUES,
)


class LogParser:
    """Turns lines into points. It keeps state, since many lines give only a step or an epoch."""

    def __init__(self, metric: str, pattern: str | None, earlier_step: float = 0) -> None:
        self._metric = metric
        self._pattern = re.compile(pattern) if pattern else None
        own = [w for w in line_formats.words(metric) if w not in SPLITS] or line_formats.words(
            metric
        )
        self._quantity = "_".join(own)
        self._wanted = {"loss", self._quantity}
        #: A line without one of these, in lower case, is not worth parsing, unless it is a row.
        self.cues = () if pattern else (*_CUES, own[0].encode())
        self.tables = columns.Tables(self._wanted)
        self._timeline, self._ranks, self._series = Timeline(earlier_step), Ranks(), Series()
        self._parts, self._search = runs.Parts(), runs.RateSearch()
        self._has_several_runs = False
        self._epoch = Position()
        self._heading = ""
        #: The latest bar without values, and that bar as it was at the last training value.
        self._bar = self._bar_before = Position()
        self._on_bar = BarValues()
        self._validating: Values | None = None
        self._training_points = 0
        self._rate: float | None = None

    def read(self, line: str, redrawn: bool = False) -> list[Values]:
        """The points that the line completes, with `step` and `epoch` where known."""
        line = _ESCAPES.sub("", line)
        rank, is_bar = rank_of(line), redrawn or "%|" in line
        if self._pattern:
            found, position = self._match(self._pattern, line)
        else:
            line = self._as_plain(line)
            position = read_position(line)
            positioned = position.step is not None or position.epoch is not None
            found = line_formats.find(line, self._wanted, positioned, self._heading)
        self._note_context(line, position, bool(found.values))
        rate = line_formats.learning_rate(line)
        # Before training begins, a rate is one of the settings, and may never be printed again.
        has_begun = found.values or self._training_points or self._epoch.epoch is not None
        if rate is not None and has_begun:
            self._rate = rate
        if not found.values:
            return []
        is_held_out = all(name.startswith(HELD_OUT) for name in found.values)
        is_batch = is_held_out and position.total and not position.named and SPLIT_WORD.search(line)
        moment = (
            position.epoch if is_held_out else None,
            position.step if position.named else None,
            self._training_points if is_held_out else None,
        )
        if is_batch:  # of a validation pass, where only the last value counts
            values = self._series.separate(found.averages, found, moment)
            done = self.finish() if self._validating and values.keys() - self._validating else []
            self._validating = self._placed(values, Position())
            return done + self.finish() if position.step == position.total and not redrawn else done
        values = self._series.separate(found.values, found, moment)
        values = self._on_bar.news(values, position.step) if is_bar else values
        where = position._replace(epoch=self._epoch.epoch, epochs=self._epoch.epochs)
        if not (values and self._ranks.is_news(rank, values, where, is_bar)):
            return []
        done = self.finish()
        if found.has_broken_gradient:  # trainers that filter NaN out of their mean are left with 0
            values = {n: math.nan if v == 0 and "loss" in n else v for n, v in values.items()}
        is_aside = found.values.keys().isdisjoint(values) or (is_held_out and self._training_points)
        if not is_aside:
            self._training_points += not is_held_out
            return [*done, self._advance(values, found, position, line, is_bar, rate)]
        return [*done, self._placed(values, position)]

    def finish(self) -> list[Values]:
        held, self._validating = self._validating, None
        return [held] if held else []

    def _as_plain(self, line: str) -> str:
        row = self.tables.spell_out(line[:1000])
        row = (
            columns.spell_out_round(line_formats.squeeze(line), self._metric, self._quantity) or row
        )
        return line_formats.tidy(line) if row is None else row

    def _note_context(self, line: str, position: Position, has_values: bool) -> None:
        heading = re.fullmatch(r"\s*(\w+)(?: \w+)?:\s*", line[:100])
        self._heading = SPLITS.get(heading[1].lower(), "") if heading else ""
        self._parts.read(line[:300], has_values)
        if not has_values:
            self._search.read_heading(line[:300])
        if position.epoch is not None and (has_values or not line_formats.is_sentence(line)):
            self._epoch = position._replace(epochs=position.epochs or self._epoch.epochs)
        if (bar := read_bar(line)) and (not has_values or position.named):
            self._bar = bar

    def _advance(
        self,
        values: Values,
        found: Found,
        position: Position,
        line: str,
        is_bar: bool,
        rate: float | None,
    ) -> Values:
        """Advance the timeline by a training point, and return the point with its step."""
        timeline, segment = self._timeline, self._timeline.segment
        was_search = self._search.has_ended(line, found.form, rate)
        if self._parts.take_change() or was_search:
            timeline.start_segment()
        # Hugging Face prints a dictionary with a fractional epoch, and its step only on its bar.
        is_dictionary = "'epoch':" in line
        counted, total = self._with_bar(position, is_dictionary)
        counted = counted._replace(epoch=self._epoch.epoch, epochs=self._epoch.epochs)
        loss = next((v for n, v in values.items() if "loss" in n), next(iter(values.values())))
        before = timeline.segment
        timeline.advance(counted, found.form, loss, is_bar or counted.step != position.step)
        if timeline.segment != before:
            was_search |= self._search.end()
        if timeline.segment != segment:
            self._rate = rate
        if timeline.segment != segment or timeline.level.has_started_over():
            self._has_several_runs |= not was_search
        point = self._placed(values, Position() if is_dictionary else position)
        if total and marks.TOTAL not in point and "step" in point:
            point[marks.TOTAL] = total
        return point | {marks.DISCARDS: 1} if was_search else point

    def _with_bar(self, position: Position, is_dictionary: bool) -> tuple[Position, float | None]:
        """Fill in a missing step or total from a bar that spans several values."""
        bar, before, self._bar_before = self._bar, self._bar_before, self._bar
        if not (bar.step and bar.total):
            return position, None
        has_lasted = bar.total == before.total and bar.step > (before.step or 0)
        own = position.step if position.step is not None else position.epoch
        if position.step is None and (is_dictionary or (own is None and has_lasted)):
            return bar, bar.total if is_dictionary else None
        agrees = own is not None and abs(own - bar.step) <= max(2, bar.total / 20)
        return position, bar.total if has_lasted and agrees else None

    def _placed(self, values: Values, position: Position) -> Values:
        timeline, point = self._timeline, dict(values)
        if timeline.step is not None:
            point["step"] = timeline.own_step(position)
        elif position.named and position.step is not None:
            point["step"] = position.step
        elif position.epoch is not None and position.epoch.is_integer():
            point["step"] = position.epoch
        notes = {
            "epoch": self._epoch.epoch,
            marks.SEGMENT: timeline.segment or None,
            marks.TOTAL: timeline.total if "step" in point else timeline.total_lines,
            marks.REDONE: timeline.is_redoing or None,
            marks.DOUBT: self._doubt(),
            marks.RATE: self._rate,
        }
        return point | {name: float(note) for name, note in notes.items() if note is not None}

    def _doubt(self) -> DoubtCode | None:
        if self._search.is_on:
            return DoubtCode.LR_SEARCH
        if self._has_several_runs or self._parts.are_several:
            return DoubtCode.SEVERAL_RUNS
        return DoubtCode.SEVERAL_SERIES if self._series.is_ambiguous else None

    def _match(self, pattern: re.Pattern[str], line: str) -> tuple[Found, Position]:
        position = read_position(line_formats.squeeze(line))
        names = {index: name for name, index in pattern.groupindex.items()}
        match, values = pattern.search(line), Values()
        for index, text in enumerate(match.groups() if match else (), start=1):
            if text and (number := re.match(rf"\s*{line_formats.VALUE}", text, re.IGNORECASE)):
                values.setdefault(
                    names.get(index, self._metric), line_formats.number(number["value"])
                )
        if math.isfinite(step := values.pop("step", math.nan)):
            position = Position(position.epoch, step, named=True)
        if math.isfinite(epoch := values.pop("epoch", math.nan)):
            position = position._replace(epoch=epoch)
        if len(pattern.groupindex.keys() - {"step", "epoch"}) == len(values) == 1:
            ((name, value),) = values.items()
            values = {name if self._metric in name else self._metric: value}
        return Found(values, values), position

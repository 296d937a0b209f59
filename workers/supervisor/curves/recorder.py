"""One record of a task's points, from its three sources: a hook, `report`, and its output.

What the script reports itself comes first, then what its trainer's hook does, then what it prints.
"""

import json
import math
import time
from collections.abc import Callable
from functools import lru_cache

from . import line_formats, marks
from .marks import NOT_VALUES, DoubtCode, Values
from .positions import Position
from .thinning import Thinner
from .timeline import Timeline

_MAX_NAMES = 200
#: A script often prints a value just before it reports it. The report is the one to keep.
_HOLD_SECONDS = 0.15
#: The value of `marks.BEGINS` from a hook that will report all that its trainer prints.
_GIVES_ALL = 2
_OF_THE_RATE = (marks.RATE, marks.FIXED_RATE)
_FROM_HOOKS = (marks.HOOK, marks.BEGINS, marks.RESUMED, marks.TOTAL, *_OF_THE_RATE)
_OF_THE_RUN = (marks.DOUBT, marks.TOTAL)


class Recorder:
    def __init__(
        self, write: Callable[[bytes], None], metric: str, last_step: float, has_pattern: bool
    ) -> None:
        self._write_lines, self._has_pattern = write, has_pattern
        self._metric = _quantity(metric)
        self._thinner = Thinner(lambda name: _quantity(name) == self._metric)
        self._first_step = self._step = last_step
        self._has_own_steps = False
        self._counts: dict[tuple[str, ...], int] = {}
        self._reported: set[str] = set()
        self._hooked: set[str] = set()
        self._held: list[Values] = []
        self._partial = b""
        self._timeline = Timeline()
        self._printed_segment = 0.0
        #: Whether the steps are a hook's, or the script's own through `report`.
        self._hook_leads = self._script_leads = False
        self._hook_pid, self._hook_gives_all = 0.0, False
        #: The marks that every point of the current segment gets.
        self._notes: Values = {}
        #: The marks for the learning rate. A hook's come first, then `report`'s, then printed ones.
        self._hooked_rate: Values = {}
        self._reported_rate: float | None = None
        self._printed_rate: float | None = None
        self._has_points = self._discards = False
        self.segment = 0
        #: When the segment's first value came, and its latest training value.
        self.began_at = self.trained_at = 0.0

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def add_reports(self, data: bytes) -> None:
        """Take what `mlsched.report` wrote to the pipe."""
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[:8192]
        points = []
        for line in lines:
            try:
                report = {name: float(value) for name, value in json.loads(line).items()}
            except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
                continue
            for name in NOT_VALUES.intersection(report):
                is_forged = name in marks.MARKS and name not in _FROM_HOOKS
                if is_forged or not abs(report[name]) < 1e15:
                    del report[name]
            if not math.isfinite(report.get("grad_norm", 0)) and report.get("loss") == 0:
                report["loss"] = math.nan  # Hugging Face leaves NaN out of its mean
            pid = report.pop(marks.HOOK, 0)
            points += self._keep(self._from_hook(report, pid) if pid else self._from_script(report))
        self._emit(points)

    def _from_hook(self, report: Values, pid: float) -> Values:
        begins = report.pop(marks.BEGINS, 0)
        if begins:
            self._held.clear()
            self._start_segment()
            self._hooked_rate, self._hook_pid = {}, pid
        rate = {name: report.pop(name) for name in _OF_THE_RATE if name in report}
        if pid == self._hook_pid:
            self._hooked_rate |= rate
        if self._script_leads or self._has_pattern:
            return {}
        if begins:
            self._hook_leads, self._notes = True, {}
            self._hook_gives_all = begins == _GIVES_ALL
        if pid != self._hook_pid:  # an earlier training still runs beside the one that is followed
            self._notes[marks.DOUBT] = DoubtCode.SEVERAL_RUNS
            return {}
        if marks.TOTAL in report:
            self._notes[marks.TOTAL] = report[marks.TOTAL]
        self._note(self._hooked, report)
        point = {n: v for n, v in report.items() if _base_name(n) not in self._reported}
        return point if point.keys() - NOT_VALUES else point | {marks.HOOK: 1}

    def _from_script(self, report: Values) -> Values:
        self._note(self._reported, report)
        if (name := next(filter(_is_rate, report), None)) and 0 <= report[name] < math.inf:
            self._reported_rate = report[name]
        is_ours = any(_quantity(name) in ("loss", self._metric) for name in report)
        if "step" in report and is_ours and not self._script_leads:
            self._script_leads = True
            if self._hook_leads:  # whose steps may be in another unit
                self._start_segment(discards=True)
                self._notes = {}
        elif self._hook_leads and not self._script_leads:
            report.pop("step", None)
        if (loss := report.get("loss", report.get("train_loss"))) is not None:
            before = self._timeline.segment
            where = Position(report.get("epoch"), report.get("step"), named=True)
            self._timeline.advance(where, (), loss)
            if self._timeline.segment != before and not self._hook_leads:
                self._start_segment()
                self._notes = {marks.DOUBT: DoubtCode.SEVERAL_RUNS}
        return report

    @staticmethod
    def _note(names: set[str], report: Values) -> None:
        if len(names) < _MAX_NAMES:
            names.update(map(_base_name, report.keys() - NOT_VALUES))

    def add_printed(self, found: list[Values]) -> None:
        now = time.time()
        self._held += [{**values, "time": now} for values in found]

    def _from_output(self, point: Values) -> Values:
        segment, discards = point.pop(marks.SEGMENT, 0), point.pop(marks.DISCARDS, 0)
        self._printed_rate = point.pop(marks.RATE, None)
        has_changed, self._printed_segment = segment != self._printed_segment, segment
        if self._hook_leads:  # a trainer prints much that is no point of its curve
            if self._hook_gives_all and not self._hooked:  # a bar of its first epoch
                return {}
            is_lacking = self._metric not in map(_quantity, self._hooked | self._reported)
            wanted = {n: v for n, v in point.items() if is_lacking and _quantity(n) == self._metric}
            return wanted and wanted | {"time": point["time"]}
        point = {n: v for n, v in point.items() if _base_name(n) not in self._reported}
        if self._script_leads:
            if point.get(marks.DOUBT) == DoubtCode.SEVERAL_RUNS:
                self._notes[marks.DOUBT] = DoubtCode.SEVERAL_RUNS
            point = {n: v for n, v in point.items() if n not in marks.MARKS}
        else:
            if has_changed:
                self._start_segment(bool(discards))
            self._notes = {name: point[name] for name in _OF_THE_RUN if name in point}
        return point if point.keys() - NOT_VALUES else {}

    def flush(self, hold_seconds: float = _HOLD_SECONDS) -> None:
        before = time.time() - hold_seconds if hold_seconds else math.inf
        ripe = [values for values in self._held if values["time"] <= before]
        self._held = [values for values in self._held if values["time"] > before]
        self._emit([kept for each in ripe for kept in self._keep(self._from_output(each))])

    def finish(self) -> None:
        self.flush(hold_seconds=0)
        self._emit(self._thinner.release())

    def _start_segment(self, discards: bool = False) -> None:
        if self._has_points:
            self.segment, self._discards = self.segment + 1, discards
            self._has_points = self._has_own_steps = False
            self._first_step = self._step = self.began_at = 0
            self._counts.clear()

    def _keep(self, point: Values) -> list[Values]:
        names = tuple(name for name in point if name not in NOT_VALUES)
        if not names and "step" not in point:
            return []
        point.setdefault("time", time.time())
        self._place(point, names)
        if names:
            self.began_at = self.began_at or point["time"]
        if not names or not all(name.startswith(line_formats.HELD_OUT) for name in names):
            self.trained_at = point["time"]
        point |= self._notes
        rate = self._printed_rate if self._reported_rate is None else self._reported_rate
        if names and (self._hooked_rate or rate is not None):
            point |= self._hooked_rate or {marks.RATE: rate or 0.0}
        if self.segment:
            point[marks.SEGMENT] = self.segment
        if self._has_points:
            return self._thinner.add(point, names)
        if self._discards:
            point[marks.DISCARDS] = 1
        self._has_points, self._discards = True, False
        return [*self._thinner.release(), point]

    def _place(self, point: Values, names: tuple[str, ...]) -> None:
        if "step" in point:
            self._step, self._has_own_steps = point["step"], True
            return
        if not self._has_own_steps:
            key = names if names in self._counts or len(self._counts) < _MAX_NAMES else ()
            self._counts[key] = self._counts.get(key, 0) + 1
            self._step = max(self._step, self._first_step + self._counts[key])
            point[marks.COUNTED] = 1
        point["step"] = self._step

    def _emit(self, points: list[Values]) -> None:
        lines = [
            json.dumps(
                {n: v if math.isfinite(v) else None for n, v in point.items()},
                separators=(",", ":"),
            )
            for point in points
        ]
        if lines:
            self._write_lines("\n".join(lines).encode() + b"\n")


def _base_name(name: str) -> str:
    return name.removeprefix("train_")


@lru_cache(1024)
def _quantity(name: str) -> str:
    return "_".join(word for word in line_formats.words(name) if word not in line_formats.SPLITS)


@lru_cache(1024)
def _is_rate(name: str) -> bool:
    return bool(line_formats.RATE_NAME.fullmatch(name))

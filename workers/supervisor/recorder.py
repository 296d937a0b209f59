"""Writing a task's metrics, thinned so that their size grows only with the log of their number."""

import json
import math
import time

from .phrases import Values
from .segments import SegmentWriter

#: Reports with the same names are all kept up to here...
KEPT_IN_FULL = 10_000
#: ...and then the gap between kept ones doubles after every so many.
KEPT_PER_DOUBLING = 2000
_LONGEST_GAP_SECONDS = 60.0
_MAX_SERIES = 32
_MAX_NAMES = 200
#: A script often prints a value just before it reports it. The report is the one to keep.
_HOLD_SECONDS = 0.15
_POSITION = ("step", "epoch", "time")


class _Series:
    seen: int = 0
    kept: int = 0
    kept_at: float = 0.0
    skipped: Values | None = None


class Recorder:
    def __init__(self, writer: SegmentWriter, last_step: float) -> None:
        self._writer = writer
        self._first_step = self._step = last_step
        self._has_own_steps = False
        self._series: dict[tuple[str, ...], _Series] = {}
        self._reported_names: set[str] = set()
        self._held: list[Values] = []
        self._partial = b""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def add_reports(self, data: bytes) -> None:
        """Take what `mlsched.report` wrote to the pipe."""
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[:8192]
        reports = []
        for line in lines:
            try:
                report = {name: float(value) for name, value in json.loads(line).items()}
            except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
                continue
            if len(self._reported_names) < _MAX_NAMES:
                self._reported_names.update(map(_base_name, report.keys() - _POSITION))
            reports.append(report)
        self._write(reports)

    def add_detected(self, found: list[Values]) -> None:
        now = time.time()
        self._held += [{**values, "time": now} for values in found]

    def flush(self, everything: bool = False) -> None:
        before = math.inf if everything else time.time() - _HOLD_SECONDS
        ripe = [values for values in self._held if values["time"] <= before]
        self._held = [values for values in self._held if values["time"] > before]
        known = self._reported_names
        news = ({n: v for n, v in each.items() if _base_name(n) not in known} for each in ripe)
        self._write([values for values in news if values.keys() - _POSITION])
        if everything:
            last = [series.skipped for series in self._series.values() if series.skipped]
            self._emit(sorted(last, key=lambda report: report["step"]))

    def _write(self, reports: list[Values]) -> None:
        self._emit([report for report in reports if self._keep(report)])

    def _keep(self, report: Values) -> bool:
        names = tuple(name for name in report if name not in _POSITION)
        if not names and "step" not in report:
            return False
        if names not in self._series and len(self._series) >= _MAX_SERIES:
            names = ()
        series = self._series.get(names) or self._series.setdefault(names, _Series())
        series.seen += 1
        self._position(report, series)
        gap = 1 << max(0, (series.kept - KEPT_IN_FULL) // KEPT_PER_DOUBLING + 1)
        if series.seen % gap and report["time"] - series.kept_at < _LONGEST_GAP_SECONDS:
            series.skipped = report
            return False
        series.kept, series.kept_at, series.skipped = series.kept + 1, report["time"], None
        return True

    def _position(self, report: Values, series: _Series) -> None:
        for name in _POSITION:
            if not abs(report.get(name, 0)) < 1e15:
                del report[name]
        report.setdefault("time", time.time())
        if "step" in report:
            self._step, self._has_own_steps = report["step"], True
            return
        if not self._has_own_steps:
            self._step = max(self._step, self._first_step + series.seen)
            report["_counted"] = 1
        report["step"] = self._step

    def _emit(self, reports: list[Values]) -> None:
        lines = [
            json.dumps(
                {n: v if math.isfinite(v) else None for n, v in report.items()},
                separators=(",", ":"),
            )
            for report in reports
        ]
        if lines:
            self._writer.write("\n".join(lines).encode() + b"\n")


def _base_name(name: str) -> str:
    return name.removeprefix("train_")

"""The table that compares results, for the terminal and the report."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlsched.model.wording import duration

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "policy": ("POLICY", str),
    "placement": ("PLACEMENT", str),
    "jobs": ("JOBS", str),
    "avg_jct": ("MEAN JCT", duration),
    "p99_jct": ("P99 JCT", duration),
    "avg_wait": ("MEAN WAIT", duration),
    "makespan": ("MAKESPAN", duration),
    "utilization": ("USE", "{:.0%}".format),
    "deadline_ratio": ("ON TIME", "{:.1%}".format),
    "accuracy_ratio": ("ACCURATE", "{:.1%}".format),
    "avg_accuracy": ("ACCURACY", "{:.4f}".format),
    "bandwidth_gb": ("TRAFFIC", lambda gb: f"{gb / 1000:,.0f} TB" if gb > 1e4 else f"{gb:,.0f} GB"),
    "throughput": ("THROUGHPUT", "{:.2f}".format),
    "below_tolerance": ("TOO SLOW", "{:.1%}".format),
    "preemptions": ("PREEMPTED", str),
    "stopped_early": ("STOPPED", str),
    "decision_ms": ("ROUND", "{:.2f} ms".format),
}
#: Shown only if some result has one above zero.
_OPTIONAL = ("bandwidth_gb", "stopped_early")


def table(summaries: Sequence[Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows."""
    shown = [
        key
        for key in _COLUMNS
        if any(each[key] if key in _OPTIONAL else each[key] is not None for each in summaries)
    ]
    rows = [
        ["-" if s[key] is None else _COLUMNS[key][1](s[key]) for key in shown] for s in summaries
    ]
    return [_COLUMNS[key][0] for key in shown], rows

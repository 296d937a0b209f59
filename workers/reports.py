"""Turning the lines of a task's metrics file into a `Reported` event."""

from functools import lru_cache
from typing import Literal

from mlsched.model import events, metrics
from mlsched.model.progress import Doubt

from .supervisor.curves import marks

_DOUBTS = {float(each): Doubt[each.name] for each in marks.DoubtCode}
_CONTEXT = (marks.SEGMENT, marks.TOTAL, marks.DOUBT, marks.DISCARDS, marks.REDONE, marks.RESUMED)


@lru_cache(256)
def _context(
    segment: float | None, total: float | None, doubt: float | None, *flags: float | None
) -> events.Context:
    total = total if total and total > 0 else None
    return events.Context(int(segment or 0), total, _DOUBTS.get(doubt or 0), *map(bool, flags))


def read_reports(
    task: str, offset: int, lines: bytes, metric: str, began: float
) -> events.Reported:
    def value(report: dict[str, float | None], name: str | None) -> float | Literal["nan"] | None:
        if name is None:
            return None
        number = report[name]
        return "nan" if number is None else number

    samples = []
    training_name = validation_name = None
    for report in metrics.parse_lines(lines):
        training, validation = metrics.forms(metric, report)
        training_name, is_test = training or training_name, metrics.is_test(metric, validation)
        validation_name = (
            (validation_name or validation) if is_test else validation or validation_name
        )
        loss = metrics.forms("loss", report)[0]
        samples.append(
            events.Sample(
                step=report["step"] or 0,
                seconds=round((report["time"] or began) - began, 4),
                training=value(report, training),
                validation=value(report, validation),
                epoch=report.get("epoch"),
                counted=marks.COUNTED in report,
                batch=report.get("batch_size") if "iteration_seconds" in report else None,
                iteration_seconds=report.get("iteration_seconds"),
                noise_scale=report.get("noise_scale"),
                loss=None if loss == training else value(report, loss),
                context=_context(*map(report.get, _CONTEXT), is_test),
                rate=report.get(marks.RATE),
                is_rate_fixed=marks.FIXED_RATE in report,
            )
        )
    names = (name and name[:64] for name in (training_name, validation_name))
    return events.Reported(task, offset, samples, *names)

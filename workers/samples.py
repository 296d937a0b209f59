"""From the lines of a task's metrics to what the scheduler needs of each."""

from typing import Literal

from mlsched.model import events, metrics
from mlsched.model.deployment import asked_rates


def read_samples(lines: bytes, metric: str, began: float) -> list[events.Sample]:
    def value(report: dict[str, float | None], name: str | None) -> float | Literal["nan"] | None:
        if name is None:
            return None
        number = report[name]
        return "nan" if number is None else number

    samples = []
    for report in metrics.parse_lines(lines):
        training, validation = metrics.forms(metric, report)
        samples.append(
            events.Sample(
                step=report["step"] or 0,
                seconds=round((report["time"] or began) - began, 4),
                training=value(report, training),
                validation=value(report, validation),
                epoch=report.get("epoch"),
                counted=metrics.COUNTED in report,
                batch=report.get("batch_size") if "iteration_seconds" in report else None,
                iteration_seconds=report.get("iteration_seconds"),
                noise_scale=report.get("noise_scale"),
                port=report.get("port"),
                cores=report.get("cores"),
                revision=report.get("revision"),
                rates=asked_rates(report) if "revision" in report else None,
            )
        )
    return samples

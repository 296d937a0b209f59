"""Measured learning curves: those of the examples, which ship here, or a folder of Pollux's."""

import json
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from mlsched.sim.readers.application import Application, application_folders


class Measured(NamedTuple):
    """One training run, epoch by epoch."""

    accuracy: Sequence[float]
    #: The metric that the run reported: its accuracy, or a loss or error.
    metric: Sequence[float]
    mode: str


def example_runs(text: str | None = None) -> list[dict[str, list[float]]]:
    """Parse the runs that benchmarks/record_curves.py recorded."""
    text = text or files(__package__).joinpath("example-curves.jsonl").read_text()
    return [json.loads(line) for line in text.splitlines()]


def measured_curves(profiles: Path | None) -> dict[str, list[Measured]]:
    """The measured runs of each family."""
    curves = defaultdict(list)
    if profiles is None:
        for run in example_runs():
            curves[str(run["family"])].append(Measured(run["val_acc"], run["val_acc"], "max"))
        return dict(curves)
    for name, folder in application_folders(profiles).items():
        application = Application(folder)
        for each in application.runs:
            curves[name].append(Measured(application.accuracy(each), each.metric, application.mode))
    return dict(curves)

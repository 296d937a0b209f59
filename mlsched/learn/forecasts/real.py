"""Real curves, read from the reference data, and the varied families that are cut from them."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from mlsched.learn.forecasts.generated import Recording, Values

_FEWEST_POINTS = 10


class Task(NamedTuple):
    name: str
    source: str
    metric: str
    mode: str
    #: The values of each run that stayed finite.
    runs: list[Values]


def tasks(folder: Path) -> list[Task]:
    """Read `index.csv`, and for each of its tasks a file with a column of `values`."""

    def rows(name: str) -> list[dict[str, str]]:
        with (folder / f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    found = []
    for row in rows("index"):
        runs = (np.array(run["values"].split(), dtype=float) for run in rows(row["task"]))
        finite = [run for run in runs if np.isfinite(run).all()]
        found.append(Task(row["task"], row["source"], row["metric"], row["mode"], finite))
    return found


def family(draws: Generator, task: Task, size: int) -> list[Recording]:
    """Some of the task's runs, as if they had been shorter, evaluated less often or rescaled."""
    runs = task.runs
    if len(runs) > 4 * size and draws.random() < 0.25:  # a narrower search, of runs that end alike
        ranked = sorted(runs, key=np.min if task.mode == "min" else np.max)
        first = draws.integers(len(runs) - 2 * size)
        runs = ranked[first : first + 2 * size]
    kept = 1.0 if draws.random() < 0.6 else draws.uniform(0.4, 1)
    every = draws.choice([1, 1, 1, 2, 3, 5])
    stretch = 1.0 if draws.random() < 0.4 else np.exp(draws.normal(0, 0.6))
    as_error = task.mode == "max" and draws.random() < 0.2
    is_training = draws.random() < 0.1 or not task.metric.startswith("val_")
    recordings = []
    for index in draws.permutation(len(runs))[:size]:
        values = runs[index][: max(_FEWEST_POINTS, round(kept * len(runs[index])))]
        gap = max(1, min(every, len(values) // _FEWEST_POINTS))
        values = np.minimum(values[gap - 1 :: gap], 1e15)
        values = (1 - values if as_error else values) ** stretch
        losses = -values if task.mode == "max" and not as_error else values
        recordings.append(Recording(losses, None, _smoothed(losses) if is_training else None))
    return recordings


def _smoothed(losses: Values) -> Values:
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(losses, 2, mode="edge"), 5)
    return np.asarray(np.median(windows, axis=1))

"""Real curves as logs, run through `mlsched replay` with the networks of one's choice."""

import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import safetensors.numpy

from mlsched.cli.main import main
from mlsched.learn.forecasts.generated import Values
from mlsched.learn.forecasts.real import Task
from mlsched.model.events import Reported
from mlsched.scheduling.predict import network

replay = import_module("mlsched_workers.replay")


def losses(task: Task, run: int) -> Values:
    return task.runs[run] if task.mode == "min" else -task.runs[run]


def is_near(found: float, best: float) -> bool:
    return found <= best + 0.01 * abs(best)


def oracle(curve: Values) -> int:
    return next(step for step, loss in enumerate(curve, 1) if is_near(loss, curve.min()))


@contextlib.contextmanager
def networks(folder: Path | None) -> Iterator[None]:
    """Use the networks in this folder in place of those that ship."""
    found = {
        path.stem: network.Ensemble(safetensors.numpy.load_file(path))
        for path in (folder.glob("*.safetensors") if folder else ())
    }
    with patch.object(network, "shipped", found.__getitem__ if folder else network.shipped):
        yield


class Logs:
    """A log for each of a task's runs. Each is parsed only once."""

    def __init__(self, task: Task) -> None:
        self.task, self._folder = task, TemporaryDirectory()
        self._parsed: dict[Path, list[Reported]] = {}
        self._read_log = replay.read_log

    def _read(self, path: Path, *others: Any) -> list[Reported]:
        if path not in self._parsed:
            values, metric = self.task.runs[int(path.stem)], self.task.metric
            lines = (f"epoch {n}/{len(values)} {metric} {v:.6e}" for n, v in enumerate(values, 1))
            path.write_text("\n".join(lines))
            self._parsed[path] = self._read_log(path, *others)
        return self._parsed[path]

    def replay(self, runs: Sequence[int], *options: str) -> list[dict[str, Any]]:
        paths = [f"{self._folder.name}/{run}.log" for run in runs]
        named = (f"--metric={self.task.metric}", f"--mode={self.task.mode}", "--json")
        with (
            patch.object(replay, "read_log", self._read),
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.redirect_stdout(output := io.TextIOWrapper(io.BytesIO())),
        ):
            assert main(["replay", *paths, *named, *options]) == 0
        output.seek(0)
        rows: list[dict[str, Any]] = json.load(output)
        return rows

    def stops(self, runs: Sequence[int], *options: str) -> list[int]:
        rows = zip(runs, self.replay(runs, *options), strict=True)
        return [int(row["stopped_at"] or len(self.task.runs[run])) for run, row in rows]


def of_runs(task: Task, runs: Sequence[int], stops: Sequence[int]) -> tuple[float, float]:
    """The share of steps saved, and of runs that came within 1% of their best."""
    pairs = [(losses(task, run), stop) for run, stop in zip(runs, stops, strict=True)]
    saved = np.mean([1 - stop / len(curve) for curve, stop in pairs])
    return float(saved), float(np.mean([stop >= oracle(curve) for curve, stop in pairs]))


def of_a_sweep(task: Task, runs: Sequence[int], stops: Sequence[int]) -> tuple[float, float]:
    """The share of steps saved, and whether the sweep came within 1% of its best."""
    found = min(losses(task, run)[:stop].min() for run, stop in zip(runs, stops, strict=True))
    best = min(losses(task, run).min() for run in runs)
    return of_runs(task, runs, stops)[0], float(is_near(found, best))

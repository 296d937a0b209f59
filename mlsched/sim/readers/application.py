"""One of Pollux's applications: its measured step times and training runs.

Progress follows Pollux's model. A step at batch size B is worth (V + S) / (V x B0 / B + S) steps
at the initial size B0, where S is the squared norm of the gradient and V its variance.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from mlsched.errors import BadInput
from mlsched.model.spec import Shape
from mlsched.sim.readers.table import Row, Table, between
from mlsched.sim.trace import StepTime

#: Where Pollux allows fewer samples on a GPU than it measured.
_LOCAL_BATCH_LIMITS = {"yolov3": 8}
#: The most GPUs that were measured.
MOST_WORKERS = 64
_RUN_FILE = re.compile(r"validation-([1-9]\d*)\.csv", re.IGNORECASE)
_TIME_COLUMNS = ("local_bsz", "step_time", "sync_time")

#: (step time, synchronisation time) by the samples on each GPU.
_Times = dict[int, Sequence[float]]


class ApplicationRun(NamedTuple):
    """A training run at one batch size, epoch by epoch."""

    batch: int
    progress: Sequence[float]
    metric: Sequence[float]
    grad_sqr: Sequence[float]
    grad_var: Sequence[float]


def application_folders(profiles: Path) -> dict[str, Path]:
    """Each application's folder by name, found in `profiles` or in `profiles/traces`."""
    for parent in (profiles, profiles / "traces"):
        folders = sorted(parent.iterdir()) if parent.is_dir() else []
        if found := {f.name.lower(): f for f in folders if f.is_dir() and _run_files(f)}:
            return found
    raise BadInput(f"--profiles {profiles}: expected folders that hold validation-BATCH.csv files")


def _run_files(folder: Path) -> dict[int, Path]:
    return {int(m[1]): path for path in folder.iterdir() if (m := _RUN_FILE.fullmatch(path.name))}


def _read_run(batch: int, path: Path) -> ApplicationRun:
    columns = ("progress", "metric", "grad_sqr", "grad_var")
    rows = [
        [row.number(column, -1e30 if column == "metric" else 0, 1e30) for column in columns]
        for row in Table.open(path, columns)
    ]
    if not rows:
        raise BadInput(f"{path}: it has no epochs")
    return ApplicationRun(batch, *zip(*rows, strict=True))


def _times(row: Row) -> tuple[int, tuple[float, float]]:
    step = row.number("step_time", 1e-9, 1e6)
    return row.whole("local_bsz", 1), (step, row.number("sync_time", 0, step))


def _at(times: _Times, local: int) -> list[float]:
    sizes = sorted(times)
    figures = between(sizes, local, lambda index: times[sizes[index]])
    return [figure * max(1, local / sizes[-1]) for figure in figures]


def _rotation(shape: tuple[int, ...]) -> tuple[int, ...]:
    return min(shape[index:] + shape[:index] for index in range(len(shape)))


class Application:
    def __init__(self, folder: Path, profile: str = "", slowdown: float = 1.0) -> None:
        """`profile` ends the names of the files of speeds, where there is a pair for each GPU."""
        self._folder, self._profile, self._slowdown = folder, profile, slowdown
        self.runs = [_read_run(batch, path) for batch, path in sorted(_run_files(folder).items())]
        self.epochs = min(len(run.metric) for run in self.runs)
        rises = sum(run.metric[-1] - run.metric[0] for run in self.runs) >= 0
        self.mode: Literal["min", "max"] = "max" if rises else "min"
        self._step_times: dict[tuple[int, tuple[int, ...]], StepTime] = {}

    def nearest_run(self, batch: int) -> ApplicationRun:
        return min(self.runs, key=lambda run: abs(math.log(run.batch / batch)))

    def accuracy(self, run: ApplicationRun) -> list[float]:
        """Accuracy from 0 to 1 by epoch. An error becomes the lowest error seen divided by it."""
        seen = [value for each in self.runs for value in each.metric]
        if self.mode == "min":
            return [min(seen) / value if value > 0 else 1.0 for value in run.metric]
        return [value / (100 if max(seen) > 1 else 1) for value in run.metric]

    def _file(self, name: str) -> Path:
        return self._folder / (f"{name}-{self._profile}.csv" if self._profile else f"{name}.csv")

    @cached_property
    def _placed(self) -> dict[tuple[int, ...], _Times]:
        """The measured times, by the number of GPUs on each node."""
        measured: defaultdict[tuple[int, ...], _Times] = defaultdict(dict)
        for row in Table.open(path := self._file("placements"), ("placement", *_TIME_COLUMNS)):
            local, times = _times(row)
            measured[tuple(map(int, str(row.whole("placement", 1))))][local] = times
        if not measured:
            raise BadInput(f"{path}: it has no measurements")
        return dict(measured)

    @cached_property
    def _spread(self) -> list[tuple[int, int, int, tuple[float, float]]]:
        """The measurements by nodes, GPUs and local batch alone."""
        if not (path := self._file("scalability")).exists():
            return []
        return [
            (row.whole("num_nodes", 1), row.whole("num_replicas", 1), *_times(row))
            for row in Table.open(path, ("num_nodes", "num_replicas", *_TIME_COLUMNS))
        ]

    @cached_property
    def _scaled(self) -> dict[int, dict[float, _Times]]:
        """The mean times, by the number of nodes and then by the mean GPUs on each."""
        samples = defaultdict(list)
        for shape, by_size in self._placed.items():
            for local, times in by_size.items():
                samples[len(shape), sum(shape), local].append(times)
        for nodes, gpus, local, times in self._spread:
            samples[nodes, gpus, local].append(times)
        scaled: dict[int, dict[float, _Times]] = {}
        for (nodes, gpus, local), found in samples.items():
            means = [fmean(column) for column in zip(*found, strict=True)]
            scaled.setdefault(nodes, {}).setdefault(gpus / nodes, {})[local] = means
        return scaled

    def local_batch_limit(self, shape: tuple[int, ...]) -> int:
        """Pollux has one limit. Sia takes the largest that was measured on such GPUs."""
        measured = max(max(times) for times in self._placed.values())
        if not self._profile:
            return min(measured, _LOCAL_BATCH_LIMITS.get(self._folder.name.lower(), measured))
        if (times := self._placed.get(_rotation(shape))) is not None:
            return max(times)
        wider = [
            (g, local) for n, g, local, _ in self._spread if n >= len(shape) and g >= sum(shape)
        ]
        as_many = [max(times) for each, times in self._placed.items() if sum(each) == sum(shape)]
        as_many += [local for _, gpus, local, _ in self._spread if gpus == sum(shape)]
        limit = max((local for _, local in wider), default=measured)
        return min(limit, max(as_many, default=limit))

    @cached_property
    def least_local_batch(self) -> int:
        return min(size for times in self._placed.values() for size in times)

    def pass_times(self, shape: tuple[int, ...], local: int) -> list[float]:
        """The time of one pass including synchronisation, and of the synchronisation alone."""
        if (rotation := _rotation(shape)) in self._placed:
            return _at(self._placed[rotation], local)
        counts = sorted(self._scaled)

        def on_nodes(index: int) -> list[float]:
            densities = sorted(measured := self._scaled[counts[index]])
            density = sum(shape) / len(shape)
            return between(densities, density, lambda i: _at(measured[densities[i]], local))

        return between(counts, len(shape), on_nodes)

    def split(self, batch: int, shape: tuple[int, ...]) -> tuple[int, int]:
        """The passes in each step, and the samples on each GPU in a pass."""
        share = math.ceil(batch / (gpus := sum(shape)))
        passes = math.ceil(share / self.local_batch_limit(shape))
        if gpus == 1 and batch > self.runs[0].batch:
            passes = max(2, passes)  # the variance of the gradient needs two
        return passes, max(
            1, min(math.ceil(share / passes), self.runs[-1].batch // (gpus * passes))
        )

    def _gradient(self, batch: int, epoch: int) -> list[float]:
        """The gradient's squared norm and variance."""
        runs = self.runs
        return between(
            [run.batch for run in runs],
            batch,
            lambda index: (runs[index].grad_sqr[epoch], runs[index].grad_var[epoch]),
        )

    def gain(self, batch: int, epoch: int) -> float:
        square, variance = self._gradient(batch, epoch)
        below = variance * self.runs[0].batch / batch + square
        return (variance + square) / below if below else 1.0

    def most_workers(self, batch: int) -> int:
        return max(1, min(MOST_WORKERS, batch // self.least_local_batch))

    def step_time(self, asked_batch: int, size: Shape, nodes: Sequence[str]) -> StepTime:
        shape = tuple(count for _, count in sorted(Counter(nodes).items()))
        batch = size.batch or asked_batch
        if batch != asked_batch or len(nodes) > self.most_workers(batch):
            batch = max(batch, len(nodes) * self.least_local_batch)
        if (batch, shape) not in self._step_times:
            passes, local = self.split(batch, shape)
            step, sync = self.pass_times(shape, local)
            seconds = self._slowdown * (step + (passes - 1) * (step - sync))
            real_batch = len(nodes) * local * passes
            ends = [min(run.progress[epoch] for run in self.runs) for epoch in range(self.epochs)]
            gradients = (self._gradient(real_batch, epoch) for epoch in range(self.epochs))
            self._step_times[batch, shape] = StepTime(
                [
                    max(0.0, end - begin) * seconds / self.gain(real_batch, epoch)
                    for epoch, (begin, end) in enumerate(pairwise([0.0, *ends]))
                ],
                batch=batch,
                iteration_seconds=seconds * batch / real_batch,
                noise_scales=[
                    self.runs[0].batch * v / max(s, v / 1e9, 1e-30) for s, v in gradients
                ],
            )
        return self._step_times[batch, shape]

"""What is known of a job's speed at each count of workers and servers.

The fitted model gives the trend. A Gaussian process over its errors at the sizes that have been
measured corrects it nearby, and says how far each size is from any evidence.
"""

import math
from functools import cached_property

import numpy as np

from mlsched.learn.policies.agent import Floats
from mlsched.scheduling.elastic.sizes import Size, Sizes

#: What a step adds: a worker, a server, or both.
STEPS = ((1, 0), (0, 1), (1, 1))
SIZE_FEATURES = (
    *("workers", "servers", "speed-up", "doubt", "trend's lead", "tried", "sizes tried"),
    *("beyond the tried", "crosses nodes", "lead over the best tried", "takes GPUs"),
)
FEATURES = (
    *SIZE_FEATURES,
    *(f"{hope} gain past a {step}" for hope in ("likely", "hoped") for step in ("w", "s", "pair")),
    "best speed for its cost",
)
#: The Gaussian process's length scale in doublings, and its prior and noise in log speed.
_REACH, _SPREAD, _NOISE = 1.2, 0.5, 0.03
#: The least ratio that counts as faster, and the logarithm of the least gain worth a core.
_NOTABLE, LEAST_GAIN = 1.02, -6.0
_MOST_COUNTS = 20


def counts(low: int, high: int) -> list[int]:
    """The counts to consider from `low` to `high`: consecutive at first, then further apart."""
    found, growth = [low], max(1.2, (max(1, high) / max(1, low)) ** (1 / _MOST_COUNTS))
    while found[-1] < high:
        last = found[-1]
        found.append(
            min(high, last + (1 if last < 6 else 2 * math.ceil(last * (growth - 1) / 2.5)))
        )
    return found


def best_gains(worth: Floats, gpus: Floats, cores: Floats, reachable: Floats) -> Floats:
    """For each size and step, the log of the best gain per cost at any size the step leads to."""
    added = [each[None, :] - each[:, None] for each in (gpus, cores)]
    rates = (worth[None, :] - _NOTABLE * worth[:, None]) / np.maximum(np.maximum(*added), 0.5)
    best = (rates[None] * reachable).max(axis=2).T
    gains: Floats = np.log(np.maximum(best, math.exp(LEAST_GAIN)))
    return gains


def best_thrift(worth: Floats, gpus: Floats, cores: Floats) -> float:
    """The log of the best worth per cost at any size: the gain of starting a paused job."""
    return math.log((worth / np.maximum(gpus, cores)).max())


def reachable(height: int, width: int) -> Floats:
    """By step, size and other size: 1 if the step leads towards the other."""
    row, column = np.divmod(np.arange(height * width), width)
    down, right = row[None, :] - row[:, None], column[None, :] - column[:, None]
    return np.array([(down >= a) & (right >= b) for a, b in STEPS], dtype=np.float32)


class SpeedTable:
    """A job's sizes in a grid of workers (rows) by servers (columns), flattened row by row."""

    def __init__(self, sizes: Sizes, most_gpus: int, most_cores: int) -> None:
        spec = sizes.job.spec
        most_tasks = most_cores // (spec.cpus or 1)
        most_workers = min(most_tasks, most_gpus // spec.gpus) if spec.gpus else most_tasks
        low, high = spec.worker_range or (spec.workers, spec.workers)
        fewest, most = spec.server_range or (spec.servers, spec.servers)
        workers, servers = (
            list(
                filter(
                    sizes.takes_workers, spec.worker_counts or counts(low, min(high, most_workers))
                )
            ),
            counts(fewest, min(most, most_tasks)),
        )
        self.height, self.width = len(workers), len(servers)
        trend = [sizes.best(w, s) for w in workers for s in servers]
        self._fitted = np.log([sizes.fitted_rate(size) for size in trend])
        tried = [sizes.best(*shape) for shape in sizes.tried]
        self._tried = np.array([sizes.has_tried(size) for size in trend])
        shift, self._doubt = _correction(sizes, trend, tried)
        measured = np.log([size.rate for size in trend])
        self._level = np.where(self._tried, measured, self._fitted + shift)
        self._best_tried = math.log(max(size.rate for size in tried or trend[:1]))
        self._most_tried, self._count_tried = max(1, sizes.most_tried), len(tried)
        #: Each size, with its most likely speed.
        self.sizes = [
            size._replace(rate=rate, firm=True)
            for size, rate in zip(trend, np.exp(self._level).tolist(), strict=True)
        ]
        #: The cost of each size in cores. GPUs are converted at the cluster's cores per GPU.
        self.gpus = np.array([s.gpus * most_cores / most_gpus for s in trend], dtype=np.float32)
        self.cores = np.array([size.cores for size in trend], dtype=np.float32)

    def after(self, cell: int, step: int) -> int | None:
        """The cell to which one of `STEPS` leads, unless that is off the grid."""
        row, column = cell // self.width + STEPS[step][0], cell % self.width + STEPS[step][1]
        return row * self.width + column if row < self.height and column < self.width else None

    def hoped(self, cell: int) -> Size:
        size = self.sizes[cell]
        return size._replace(rate=size.rate * math.exp(self._doubt[cell]))

    @cached_property
    def rows(self) -> Floats:
        workers, servers = np.array([size.shape[:2] for size in self.sizes]).T
        speedup = self._level - self._level[0]
        columns = [
            *(np.log(workers), np.log1p(servers), speedup, self._doubt, self._fitted - self._level),
            *(self._tried, math.log1p(self._count_tried)),
            np.log(np.maximum(1, workers / self._most_tried)),
            [size.nodes > 1 for size in self.sizes],
            *(self._level - self._best_tried, bool(self.sizes[0].gpus)),
        ]
        ways = reachable(self.height, self.width)
        gains = (
            best_gains(np.exp(level).astype(np.float32), self.gpus, self.cores, ways)
            for level in (speedup, speedup + self._doubt)
        )
        thrift = np.full(len(speedup), best_thrift(np.exp(speedup), self.gpus, self.cores))
        return np.column_stack([*np.broadcast_arrays(*columns), *gains, thrift]).astype(np.float32)


def _correction(sizes: Sizes, wanted: list[Size], tried: list[Size]) -> tuple[Floats, Floats]:
    """The mean and the deviation of the trend's error at the wanted sizes."""
    if not tried:
        return np.zeros(len(wanted), np.float32), np.full(len(wanted), _SPREAD, np.float32)
    at, seen = (np.log2(np.maximum([s.shape[:2] for s in each], 0.5)) for each in (wanted, tried))
    across, among = (
        _SPREAD**2 * _likeness(np.linalg.norm(each[:, None] - seen[None], axis=2) / _REACH)
        for each in (at, seen)
    )
    weights = np.linalg.solve(among + _NOISE**2 * np.eye(len(tried)), across.T).T
    errors = np.log([size.rate / sizes.fitted_rate(size) for size in tried])
    doubt = np.sqrt(np.maximum(0, _SPREAD**2 - (weights * across).sum(axis=1)))
    return weights @ errors, doubt


def _likeness(distance: Floats) -> Floats:
    """Matern's kernel of order 3/2."""
    likeness: Floats = (1 + 3**0.5 * distance) * np.exp(-(3**0.5) * distance)
    return likeness

"""How fast DL2's job types train: by its formula, or between its measurements."""

import ast
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlsched.errors import BadInput
from mlsched.model.spec import Shape
from mlsched.sim.readers.table import read_text
from mlsched.sim.trace import StepTime

MEASUREMENTS_FILE = "config_speed.txt"
_NEIGHBOURS = 4


class JobType(NamedTuple):
    name: str
    gpus: int
    step_seconds: float
    size_mb: float
    epoch_steps: int
    remote_mb_per_second: float
    local_mb_per_second: float
    epochs: int
    #: Measured with one worker and one server. The formula is scaled to agree with it there.
    base_speed: float


#: From the authors' simulator.
TYPES = (
    JobType("resnet-50", 1, 0.449, 102.2, 115, 91.875, 306.5, 9000, 15.8),
    JobType("vgg-16", 1, 0.535, 553.4, 115, 233.0, 427.75, 28800, 9.6),
    JobType("resnext-110", 1, 0.226, 6.92, 390, 59.5, 63.0, 1500, 382.8),
    JobType("inception-bn", 1, 0.815, 42.1, 120, 145.875, 1082.125, 16200, 169.8),
    JobType("seq2seq", 1, 0.075, 36.5, 780, 120.125, 181.125, 28500, 276.7),
    JobType("cnn-text", 0, 0.585, 24.0, 193, 60.75, 159.625, 13800, 61.9),
    JobType("dssm", 0, 0.567, 6.0, 349, 92.125, 65.625, 9900, 462.2),
    JobType("wlm", 1, 0.154, 19.2, 165, 10.375, 22.875, 6900, 162.0),
)

#: Speeds by type, and by (servers, workers).
Measurements = dict[str, dict[tuple[int, int], float]]


def read_measurements(profiles: Path) -> Measurements:
    path = profiles / MEASUREMENTS_FILE if profiles.is_dir() else profiles
    found: Measurements = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip() or not (found or "(" in line):
            continue  # blank, or a title
        try:
            model, _, _, servers, workers, speeds, *_ = ast.literal_eval(line.strip()[:10_000])
            name = model.lower().removesuffix("-classification")
            if 0 < (speed := float(sum(speeds))) < 1e12:  # zero is a failed measurement
                found.setdefault(name, {})[int(servers), int(workers)] = speed
        except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
            raise BadInput(
                f"{path}: line {number}: expected (model, mode, batch, servers, workers, [speeds])"
            ) from None
    if missing := [kind.name for kind in TYPES if kind.name not in found]:
        raise BadInput(f"{path}: it has no speeds of {', '.join(missing)}")
    return found


def _between(speeds: dict[tuple[int, int], float], at: tuple[int, int]) -> float:
    """Interpolate by inverse distance, which never leaves the range of what was measured."""
    if at in speeds:
        return speeds[at]
    nearest = sorted(speeds, key=lambda point: math.dist(point, at))[:_NEIGHBOURS]
    weights = {point: math.dist(point, at) ** -2 for point in nearest}
    return sum(speeds[point] * weight for point, weight in weights.items()) / sum(weights.values())


def _step_seconds(kind: JobType, workers: Counter[str], servers: Counter[str]) -> float:
    """The time of one step of the slowest worker."""
    rates, fewest = [], min(workers[node] for node in servers)
    for node in workers:
        remote = kind.remote_mb_per_second
        if elsewhere := servers.total() - servers[node]:
            remote /= max(elsewhere, workers.total() - fewest)
        rates.append(min(remote, kind.local_mb_per_second / max(servers[node], workers[node])))
    return kind.step_seconds + 2 * kind.size_mb / servers.total() / min(rates)


def step_time(
    kind: JobType,
    measured: Measurements | None,
    epochs_per_report: float,
    speed_factor: float,
    reports: int,
    shape: Shape,
    nodes: Sequence[str],
) -> StepTime:
    worker_count = shape.workers
    workers, servers = Counter(nodes[:worker_count]), Counter(nodes[worker_count:])
    step_seconds = _step_seconds(kind, workers, servers)
    if measured:
        speed = _between(measured[kind.name], (servers.total(), worker_count))
    else:
        alone = _step_seconds(kind, Counter("a"), Counter("a"))
        speed = kind.base_speed * worker_count * alone / step_seconds
    seconds = epochs_per_report * kind.epoch_steps / (speed * speed_factor)
    pair_mb = 2 * kind.size_mb / servers.total() * seconds / step_seconds
    peers = [servers] * worker_count + [workers] * servers.total()
    remote = [pair_mb * (of.total() - of[node]) for of, node in zip(peers, nodes, strict=True)]
    return StepTime((seconds,) * reports, remote)

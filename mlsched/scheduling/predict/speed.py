"""How fast a job trains at each size, fitted to what it and its family have reported.

An iteration takes a sum of parts that cannot be negative, as in Optimus (Peng et al., EuroSys 2018)
and Pollux (Qiao et al., OSDI 2021): compute that workers share out, a fixed part, and the cost of
more workers, of crossing nodes and of parameter servers. A cost that no observation has shown is
taken to be small, so untried sizes look worth trying.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from operator import mul
from statistics import geometric_mean

from msgspec.structs import replace

from mlsched.model.events import Sample
from mlsched.model.family import Family, Speed
from mlsched.model.job import Job
from mlsched.model.spec import JobSpec, Shape
from mlsched.scheduling.resources.gpu_types import GpuTypes

SPEEDS_KEPT = 60
#: The least time over which a speed is measured.
_WINDOW_SECONDS = 2.0
#: A speed that changes by less than the first ratio is not stored. A change beyond the second means
#: a job of another scale, and the family's other speeds are rescaled to match.
_NOTABLE, _OTHER_SCALE = 1.05, 1.6
#: What is believed of each part before any evidence, as a share of one worker's iteration, and how
#: much that counts against an observation.
_PRIOR = (0.8, 0.2, 0.02, 0.002, 0.05, 0.002, 0.0, 0.0, 0.0)
_PRIOR_WEIGHT = 0.002
#: In place of the first, for the least of a range of batch sizes, which leaves a device part idle.
_AT_LEAST_BATCH = 0.4
#: Beyond the largest batch that was measured, an iteration is hoped to grow by this power of it.
_HOPE = 0.4
_FIT_ITERATIONS = 300

#: The seconds that each part takes.
Costs = tuple[float, ...]


def _parts(workers: int, servers: int, nodes: int, batch: float) -> tuple[float, ...]:
    shared = 1 / servers if servers else 0.0
    across = nodes > 1
    return (
        *(batch / workers, 1.0, workers > 1, workers - 1),
        *(across, (nodes - 1) ** 0.5 if across else 0.0),
        *(shared / workers, shared, servers),
    )


def _seconds(costs: Costs, speed: Speed) -> float:
    return max(1e-9, sum(map(mul, costs, _parts(*speed[:3], speed.batch or 1))))


def _scale(costs: Costs, speeds: Sequence[Speed]) -> float:
    """How many times as long as these costs say the iterations took."""
    return geometric_mean(each.seconds / _seconds(costs, each) for each in speeds)


@lru_cache(maxsize=1024)
def _fit(speeds: tuple[Speed, ...], like: Costs) -> Costs:
    """Least squares on relative errors, by coordinate descent, which keeps each part above zero."""
    first = min(speeds, key=lambda speed: speed.workers)
    units = [first.seconds] * len(like)
    units[0] /= (first.batch or 1) / first.workers
    scale = _scale(like, speeds)
    shares = [scale * cost / unit for cost, unit in zip(like, units, strict=True)]
    rows = [
        [p * u / s.seconds for p, u in zip(_parts(*s[:3], s.batch or 1), units, strict=True)]
        for s in speeds
    ]
    columns = list(zip(*rows, strict=True))
    used = [index for index, column in enumerate(columns) if any(column)]
    products = [[sum(map(mul, one, other)) for other in columns] for one in columns]
    wanted = [sum(c) + _PRIOR_WEIGHT * prior for c, prior in zip(columns, shares, strict=True)]
    for index, row in enumerate(products):
        row[index] += _PRIOR_WEIGHT
    for _ in range(_FIT_ITERATIONS):
        before = shares.copy()
        for index in used:
            excess = sum(map(mul, products[index], shares)) - wanted[index]
            shares[index] = max(0.0, shares[index] - excess / products[index][index])
        if math.dist(before, shares) < 1e-5:
            break
    return tuple(map(mul, shares, units))


class SpeedModel:
    """The speeds on one type of GPU. `like` has the costs to expect; only their ratios count."""

    def __init__(self, speeds: tuple[Speed, ...], like: Costs = _PRIOR) -> None:
        self.costs = _fit(speeds, like) if speeds else like
        self.is_seen = bool(speeds)
        self.most_workers = max((speed.workers for speed in speeds), default=0)
        #: The fit's errors, as ratios: by workers and servers, by nodes, and then by rising batch.
        self._errors: dict[tuple[int, int], dict[int, list[tuple[int, float]]]] = {}
        for each in sorted(speeds, key=lambda speed: speed.batch or 1):
            errors = self._errors.setdefault(each[:2], {}).setdefault(each.nodes, [])
            errors.append((each.batch or 1, each.seconds / _seconds(self.costs, each)))
        self.tried = self._errors.keys()

    def line(self, workers: int, servers: int, nodes: int) -> tuple[float, float]:
        """The fitted seconds of an iteration: for each sample, and whatever the batch."""
        return self.costs[0] / workers, sum(
            map(mul, self.costs, _parts(workers, servers, nodes, 0))
        )

    def fitted(self, shape: Shape, nodes: int) -> float:
        each, fixed = self.line(shape.workers, shape.servers, nodes)
        return max(1e-9, each * (shape.batch or 1) + fixed)

    def _errors_at(self, shape: Shape, nodes: int) -> list[tuple[int, float]]:
        by_nodes = self._errors.get(shape[:2])
        return by_nodes[min(by_nodes, key=lambda count: abs(count - nodes))] if by_nodes else []

    def iteration_seconds(self, shape: Shape, nodes: int) -> float:
        """The fit, corrected by the nearest measurements with these tasks."""
        if not (errors := self._errors_at(shape, nodes)):
            return self.fitted(shape, nodes)
        above = bisect_left(errors, (batch := shape.batch or 1,))
        (low, at_low), (high, at_high) = (
            errors[max(0, above - 1)],
            errors[min(above, len(errors) - 1)],
        )
        share = math.log(batch / low) / math.log(high / low) if high > low else 0.0
        return self.fitted(shape, nodes) * (at_low + share * (at_high - at_low))

    def hoped_seconds(self, shape: Shape, nodes: int) -> float:
        """The same, but hopeful of a batch larger than any that was measured with these tasks."""
        seconds, errors = self.iteration_seconds(shape, nodes), self._errors_at(shape, nodes)
        if not errors or (times := (shape.batch or 1) / errors[-1][0]) <= 1:
            return seconds
        known = self.iteration_seconds(shape._replace(batch=errors[-1][0]), nodes)
        return min(seconds, known * times**_HOPE)


def models(speeds: tuple[Speed, ...], spec: JobSpec, gpu_types: GpuTypes) -> dict[str, SpeedModel]:
    """A model for each type of GPU. Without GPUs, the one type has an empty name."""
    powers = tuple((kind.name, kind.power) for kind in gpu_types.values()) if spec.gpus else ()
    return _models(
        speeds, spec.gpus, spec.batch_range and spec.batch_range[0], powers or (("", 1.0),)
    )


@lru_cache(maxsize=256)
def _models(
    speeds: tuple[Speed, ...], gpus: int, batch: int | None, powers: tuple[tuple[str, float], ...]
) -> dict[str, SpeedModel]:
    """The best known type gives the others their shape. An untried one is scaled by its power."""
    by_type: dict[str, tuple[Speed, ...]] = {}
    for each in (each for each in speeds if each.gpus in (0, gpus)):
        by_type[each.gpu_type] = (*by_type.get(each.gpu_type, ()), each)
    best = max(by_type, key=lambda name: len(by_type[name]), default=None)
    prior = _PRIOR if batch is None else (_AT_LEAST_BATCH / batch, 1 - _AT_LEAST_BATCH, *_PRIOR[2:])
    anchor = SpeedModel(() if best is None else by_type[best], prior)
    usual = geometric_mean(power for _, power in powers)
    at_unit_power = [
        _scale(anchor.costs, own) * dict(powers).get(name, usual) for name, own in by_type.items()
    ]
    found = {}
    for name, power in powers:
        scale = geometric_mean(at_unit_power or [usual]) / power
        like = tuple(scale * cost for cost in anchor.costs)
        found[name] = anchor if name == best else SpeedModel(by_type.get(name, ()), like)
    return found


def gain(job: Job, batch: int | None, noise_scale: float | None = None) -> float:
    """How many steps at its smallest batch one iteration is worth (McCandlish et al., 2018)."""
    if not (batch and job.spec.batch_range):
        return 1.0
    smallest, noise = job.spec.batch_range[0], noise_scale or job.progress.noise_scale or 0.0
    return batch / smallest * (noise + smallest) / (noise + batch)


def observe(job: Job, samples: Sequence[Sample], family: Family) -> Family:
    """Measure the running attempt, and return its family's record with what that adds."""
    attempt, progress, spec = job.attempts[-1], job.progress, job.spec
    first, last = samples[0], samples[-1]
    if last.noise_scale is not None and 0 <= last.noise_scale < 1e15:
        progress.noise_scale = last.noise_scale
    if progress.mark is None or last.step < progress.mark[0]:
        progress.mark = (first.step, first.seconds)
        if attempt.startup_seconds is not None:
            earlier = family.restart_seconds or attempt.startup_seconds
            family = replace(
                family, restart_seconds=round((earlier + attempt.startup_seconds) / 2, 1)
            )
    steps, seconds = last.step - progress.mark[0], last.seconds - progress.mark[1]
    if steps < 1e-9 or seconds < max(_WINDOW_SECONDS, min(30.0, last.seconds / 10)):
        return family
    progress.mark, attempt.measured = (last.step, last.seconds), True
    batch = int(last.batch) if last.batch and 1 <= last.batch < 1e12 else spec.batch
    stated = last.iteration_seconds
    iteration = min(max(stated if stated and stated > 0 else seconds / steps, 1e-7), 1e9)
    work = seconds / steps * gain(job, batch) / iteration
    progress.work_per_step = (work + (progress.work_per_step or work)) / 2
    nodes = len({task.allocation.node for task in attempt.tasks})
    attempt.iteration_seconds = iteration
    usual = family.work_per_step
    if spec.is_elastic and not (usual and 1 / _OTHER_SCALE < work / usual < _OTHER_SCALE):
        family = replace(family, work_per_step=work)
    if spec.mix_gpus:
        return family
    size = (spec.workers, spec.servers, nodes, batch)
    return _with_speed(family, Speed(*size, iteration, attempt.gpu_type, spec.gpus))


def _with_speed(family: Family, new: Speed) -> Family:
    old = next((s for s in family.speeds if s._replace(seconds=new.seconds) == new), None)
    others = [speed for speed in family.speeds if speed is not old]
    if old:
        ratio = new.seconds / old.seconds
        if 1 / _NOTABLE < ratio < _NOTABLE:
            return family
        if not 1 / _OTHER_SCALE < ratio < _OTHER_SCALE:
            others = [s._replace(seconds=min(max(s.seconds * ratio, 1e-7), 1e9)) for s in others]
    return replace(family, speeds=(*others, new)[-SPEEDS_KEPT:])

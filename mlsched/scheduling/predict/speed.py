"""How fast a job trains at each size, fitted to what it and its family have reported.

An iteration takes a sum of parts that cannot be negative, as in Optimus (Peng et al., EuroSys 2018)
and Pollux (Qiao et al., OSDI 2021): compute that workers share out, a fixed part, and the cost of
more workers, of crossing nodes and of parameter servers. A cost that no observation has shown is
taken to be small, so untried sizes look worth trying.
"""

from collections.abc import Sequence
from functools import lru_cache
from operator import mul

from msgspec.structs import replace

from mlsched.model.events import Sample
from mlsched.model.family import Family, Speed
from mlsched.model.job import Job
from mlsched.model.spec import Shape

SPEEDS_KEPT = 60
#: The least time over which a speed is measured.
_WINDOW_SECONDS = 2.0
#: A speed that changes by less than the first ratio is not stored. A change beyond the second means
#: a job of another scale, and the family's other speeds are rescaled to match.
_NOTABLE, _OTHER_SCALE = 1.05, 1.6
#: What is believed of each part before any evidence, as a share of an observed iteration, and how
#: much that counts against an observation.
_PRIOR = (0.8, 0.2, 0.02, 0.002, 0.05, 0.002, 0.0, 0.0, 0.0)
_PRIOR_WEIGHT = 0.002
_FIT_ITERATIONS = 300


def _parts(workers: int, servers: int, nodes: int, batch: float) -> tuple[float, ...]:
    shared = 1 / servers if servers else 0.0
    across = nodes > 1
    return (
        *(batch / workers, 1.0, workers > 1, workers - 1),
        *(across, (nodes - 1) ** 0.5 if across else 0.0),
        *(shared / workers, shared, servers),
    )


@lru_cache(maxsize=1024)
def _fit(speeds: tuple[Speed, ...]) -> tuple[float, ...]:
    """Least squares on relative errors, by coordinate descent, which keeps each part above zero."""
    first = min(speeds, key=lambda speed: speed.workers)
    units = [first.seconds] * len(_PRIOR)
    units[0] /= (first.batch or 1) / first.workers
    rows = [
        [p * u / s.seconds for p, u in zip(_parts(*s[:3], s.batch or 1), units, strict=True)]
        for s in speeds
    ]
    columns = list(zip(*rows, strict=True))
    products = [[sum(map(mul, one, other)) for other in columns] for one in columns]
    wanted = [
        sum(column) + _PRIOR_WEIGHT * prior for column, prior in zip(columns, _PRIOR, strict=True)
    ]
    shares = list(_PRIOR)
    for index, row in enumerate(products):
        row[index] += _PRIOR_WEIGHT
    for _ in range(_FIT_ITERATIONS):
        for index, row in enumerate(products):
            excess = sum(map(mul, row, shares)) - wanted[index]
            shares[index] = max(0.0, shares[index] - excess / row[index])
    return tuple(map(mul, shares, units))


class SpeedModel:
    def __init__(self, speeds: tuple[Speed, ...]) -> None:
        self._seen: dict[Shape, dict[int, float]] = {}
        for workers, servers, nodes, batch, seconds in speeds:
            self._seen.setdefault(Shape(workers, servers, batch), {})[nodes] = seconds
        self._costs = _fit(speeds) if speeds else _PRIOR
        self.tried = {speed[:2] for speed in speeds}
        self.most_workers = max((speed.workers for speed in speeds), default=0)

    def iteration_seconds(self, shape: Shape, nodes: int) -> float:
        """The time of one iteration. With no observations, only ratios between sizes are valid."""
        if not (seen := self._seen.get(shape)):
            return self.fitted(shape, nodes)
        if nodes in seen:
            return seen[nodes]
        nearest = min(seen, key=lambda count: abs(count - nodes))
        return seen[nearest] * self.fitted(shape, nodes) / self.fitted(shape, nearest)

    def fitted(self, shape: Shape, nodes: int) -> float:
        batch = (shape.batch or 1) if self._seen else 1
        return max(
            1e-9, sum(map(mul, self._costs, _parts(shape.workers, shape.servers, nodes, batch)))
        )


def gain(job: Job, batch: int | None) -> float:
    """How many steps at its smallest batch one iteration is worth (McCandlish et al., 2018)."""
    if not (batch and job.spec.batch_range):
        return 1.0
    smallest, noise = job.spec.batch_range[0], job.progress.noise_scale or 0.0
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
    return _with_speed(family, Speed(spec.workers, spec.servers, nodes, batch, iteration))


def _with_speed(family: Family, new: Speed) -> Family:
    others = [speed for speed in family.speeds if speed[:4] != new[:4]]
    if old := next((speed for speed in family.speeds if speed[:4] == new[:4]), None):
        ratio = new.seconds / old.seconds
        if 1 / _NOTABLE < ratio < _NOTABLE:
            return family
        if not 1 / _OTHER_SCALE < ratio < _OTHER_SCALE:
            others = [s._replace(seconds=min(max(s.seconds * ratio, 1e-7), 1e9)) for s in others]
    return replace(family, speeds=(*others, new)[-SPEEDS_KEPT:])

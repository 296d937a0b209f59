"""The sizes that one elastic job could have, and how fast each is expected to be."""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

from mlsched.core.view import View
from mlsched.model.family import Speed
from mlsched.model.job import Job
from mlsched.model.spec import Shape
from mlsched.predict import speed

#: What a restart is taken to cost until one has been measured.
RESTART_SECONDS = 10.0
#: What is added for saving and stopping, which no report shows.
_STOP_SECONDS = 1.0
#: A job of unknown length is taken to need as long again as it has run, and at least this.
UNKNOWN_SECONDS = 600.0
#: A size is expected to last about this long, so a restart must pay for itself within it.
HORIZON_SECONDS = 600.0
#: A job may have this many times the most workers that its family was measured with, or one node.
_REACH = 2
#: Batch sizes go up by this ratio, and change only for this much more speed.
_BATCH_STEP, _BATCH_GAIN = 2**0.5, 1.03
_KNOWN = 100


class Size(NamedTuple):
    shape: Shape
    nodes: int
    #: The GPUs that it takes; for a job without any, the cores.
    units: int
    #: Work per second.
    rate: float
    restarts: bool = True


@lru_cache(maxsize=256)
def _model(speeds: tuple[Speed, ...]) -> speed.SpeedModel:
    return speed.SpeedModel(speeds)


@lru_cache(maxsize=256)
def _known_options(model: speed.SpeedModel) -> dict[object, list[Size]]:
    """Jobs of a family that allow the same have the same options, until its speeds change."""
    return {}


def units_of(job: Job, shape: Shape) -> int:
    spec = job.spec
    return shape.workers * spec.gpus or (shape.workers + shape.servers) * (spec.cpus or 1)


class Sizes:
    def __init__(self, job: Job, view: View, units_per_node: int = 1) -> None:
        self.job, self._view = job, view
        family = view.family(job)
        self._model = _model(family.speeds)
        self.most_tried = self._model.most_workers
        self._per_node = max(1, units_per_node // (job.spec.gpus or job.spec.cpus or 1))
        self.restart_seconds = _STOP_SECONDS + (family.restart_seconds or RESTART_SECONDS)

    def rate(self, shape: Shape, nodes: int) -> float:
        return speed.gain(self.job, shape.batch) / self._model.iteration_seconds(shape, nodes)

    def best(self, workers: int, servers: int, nodes: int) -> Size:
        """With the batch size at which it makes the most progress."""
        shapes = (Shape(workers, servers, batch) for batch in self._batches)
        rate, shape = max((self.rate(shape, nodes), shape) for shape in shapes)
        return Size(shape, nodes, units_of(self.job, shape), rate)

    @cached_property
    def _batches(self) -> list[int | None]:
        spec = self.job.spec
        if spec.batch_range is None:
            return [spec.batch]
        low, high = spec.batch_range
        if self.job.progress.noise_scale is None:
            return [low]
        count = math.ceil(math.log(high / low, _BATCH_STEP))
        return [min(high, round(low * _BATCH_STEP**step)) for step in range(count + 1)]

    @cached_property
    def current(self) -> Size | None:
        """What it has, with a better batch size if there is one, as that takes no restart."""
        if (attempt := self.job.attempt) is None or attempt.stop:
            return None
        shape, nodes = self.job.spec.shape, len({task.allocation.node for task in attempt.tasks})
        as_it_is = Size(shape, nodes, units_of(self.job, shape), self.rate(shape, nodes), False)
        best = self.best(shape.workers, shape.servers, nodes)._replace(restarts=False)
        return best if best.rate > _BATCH_GAIN * as_it_is.rate else as_it_is

    @cached_property
    def smallest(self) -> Size:
        least = self.job.spec.least
        return self.best(least.workers, least.servers, math.ceil(least.workers / self._per_node))

    @cached_property
    def options(self) -> list[Size]:
        """From the smallest up, each faster than the one before."""
        spec, per_node = self.job.spec, self._per_node
        noise_scale = self.job.progress.noise_scale if spec.batch_range else None
        key = (spec.ranges, spec.least, spec.gpus, spec.cpus, per_node, noise_scale)
        if (known := _known_options(self._model)).get(key) is None:
            if len(known) > _KNOWN:
                known.clear()
            known[key] = self._find_options()
        return known[key]

    def _find_options(self) -> list[Size]:
        spec, per_node = self.job.spec, self._per_node
        workers, high = spec.worker_range or (spec.workers, spec.workers)
        high = min(high, max(per_node, _REACH * max(workers, self.most_tried)))
        found = [self.smallest]
        while workers <= high:
            nodes = math.ceil(workers / per_node)
            sizes = [self.best(workers, servers, nodes) for servers in self._servers(workers)]
            fastest = max(size.rate for size in sizes)
            size = next(size for size in sizes if size.rate > 0.98 * fastest)
            if size.rate > 1.01 * found[-1].rate:
                found.append(size)
            if workers == high:
                break
            # One by one, then by halves of a node, and then by ever more whole nodes.
            stride = 1 if nodes == 1 and workers < per_node else max(1, per_node // 2)
            stride = stride if workers < 2 * per_node else per_node * max(1, nodes // 4)
            workers = min(high, (workers // stride + 1) * stride)
        return found

    def _servers(self, workers: int) -> list[int]:
        spec = self.job.spec
        low, high = spec.server_range or (spec.servers, spec.servers)
        return sorted(
            {min(high, max(low, count)) for count in (0, workers // 2, workers, 2 * workers)}
        )

    @cached_property
    def work(self) -> float:
        """The seconds that it has left at its smallest size."""
        job, now = self.job, self._view.now
        progress, total = job.progress, job.spec.steps
        if total and progress.work_per_step and (left := total - (progress.step or 0)) >= 0:
            return max(1.0, left * progress.work_per_step / self.smallest.rate)
        ran = job.worker_seconds(now)
        longer = sorted(
            r.worker_seconds for r in self._view.family(job).runs if r.worker_seconds > ran
        )
        left = longer[len(longer) // 2] - ran if longer else max(UNKNOWN_SECONDS, ran)
        return max(1.0, left / job.spec.least.workers)

    def seconds_left(self, size: Size) -> float:
        return self.work * self.smallest.rate / size.rate + size.restarts * self.restart_seconds

    def speedup(self, size: Size) -> float:
        """Over its smallest size, less the share of the time ahead that a restart would take."""
        plain = size.rate / self.smallest.rate
        ahead = min(self.work / plain, max(HORIZON_SECONDS, 10 * self.restart_seconds))
        return plain * ahead / (ahead + size.restarts * self.restart_seconds)

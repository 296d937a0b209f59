"""The sizes at which an elastic job could run, and what each is worth."""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar, cast

from mlsched.model.family import Speed
from mlsched.model.job import Job
from mlsched.model.spec import Shape
from mlsched.scheduling.predict import speed
from mlsched.scheduling.predict.remaining import total_steps
from mlsched.scheduling.view import View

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
T = TypeVar("T")


class Size(NamedTuple):
    shape: Shape
    nodes: int
    gpus: int
    cores: int
    #: Work per second.
    rate: float
    restarts: bool = True
    #: Whether to take this size even if the speed model expects no gain.
    firm: bool = False

    @property
    def units(self) -> int:
        return self.gpus or self.cores

    def within(self, other: "Size") -> bool:
        return self.gpus <= other.gpus and self.cores <= other.cores


#: The size of a preemptible job that gets no resources in this pass.
PAUSED = Size(Shape(0), 0, 0, 0, 0.0)


@lru_cache(maxsize=256)
def _model(speeds: tuple[Speed, ...]) -> speed.SpeedModel:
    return speed.SpeedModel(speeds)


@lru_cache(maxsize=256)
def _known(model: speed.SpeedModel) -> dict[object, object]:
    """A cache of results for one speed model. New speeds give a new model, and a new cache."""
    return {}


def needs(job: Job, shape: Shape) -> tuple[int, int]:
    """The GPUs and cores that the job needs in this shape."""
    spec = job.spec
    return shape.workers * spec.gpus, (shape.workers + shape.servers) * (spec.cpus or 1)


class Sizes:
    def __init__(self, job: Job, view: View, node: tuple[int, int] | None = None) -> None:
        """`node` has the GPUs and the cores of the largest nodes."""
        self.job, self._view = job, view
        gpus, cores = node or (0, 0)
        self._tasks_per_node = max(1, cores // (job.spec.cpus or 1))
        family = view.family(job)
        self._model = _model(family.speeds)
        self.tried, self.most_tried = self._model.tried, self._model.most_workers
        self._per_node = max(1, gpus // job.spec.gpus) if job.spec.gpus else self._tasks_per_node
        #: What to settle for, from the last down, if a firm size does not fit.
        self.fallbacks: list[Size] = []
        self.restart_seconds = _STOP_SECONDS + (family.restart_seconds or RESTART_SECONDS)

    def rate(self, shape: Shape, nodes: int) -> float:
        return speed.gain(self.job, shape.batch) / self._model.iteration_seconds(shape, nodes)

    def fitted_rate(self, size: Size) -> float:
        """The rate that the fitted model predicts, ignoring any measurement at this size."""
        return speed.gain(self.job, size.shape.batch) / self._model.fitted(size.shape, size.nodes)

    def has_tried(self, shape: Shape) -> bool:
        return shape[:2] in self.tried

    def landmarks(self) -> Iterator[Size]:
        """The sizes worth a trial: doubling workers, with as many, the most, or fewest servers."""
        spec = self.job.spec
        low, high = spec.worker_range or (spec.workers, spec.workers)
        fewest, most = spec.server_range or (spec.servers, spec.servers)
        counts = [min(high, low << n) for n in range(math.ceil(math.log2(high / low)) + 1)]
        yield from (self.best(workers, min(most, max(fewest, workers))) for workers in counts)
        yield from (self.best(w, servers) for servers in (most, fewest) for w in counts[::2])

    def fewest_nodes(self, workers: int, servers: int) -> int:
        by_cores = math.ceil((workers + servers) / self._tasks_per_node) if servers else 1
        return max(by_cores, math.ceil(workers / self._per_node))

    def best(self, workers: int, servers: int, nodes: int = 0) -> Size:
        """The size with these tasks, at the batch size that makes the most progress."""
        nodes = nodes or self.fewest_nodes(workers, servers)
        shapes = (Shape(workers, servers, batch) for batch in self._batches)
        rate, shape = max((self.rate(shape, nodes), shape) for shape in shapes)
        return Size(shape, nodes, *needs(self.job, shape), rate)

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
        """The running job's size, with a better batch size if any, since that needs no restart."""
        if (attempt := self.job.attempt) is None or attempt.stop:
            return None
        shape, nodes = self.job.spec.shape, len({task.allocation.node for task in attempt.tasks})
        as_it_is = Size(shape, nodes, *needs(self.job, shape), self.rate(shape, nodes), False)
        best = self.best(shape.workers, shape.servers, nodes)._replace(restarts=False)
        return best if best.rate > _BATCH_GAIN * as_it_is.rate else as_it_is

    @cached_property
    def smallest(self) -> Size:
        least = self.job.spec.least
        return self.best(least.workers, least.servers)

    @cached_property
    def options(self) -> list[Size]:
        """The useful sizes, slowest first. Each is faster than every size that needs no more."""
        return self.shared("options", Sizes._find_options)

    def shared(self, name: Hashable, make: Callable[["Sizes"], T]) -> T:
        """Cache `make(self)` for all jobs of the family that allow the same sizes."""
        spec = self.job.spec
        noise_scale = self.job.progress.noise_scale if spec.batch_range else None
        per_node = (self._per_node, self._tasks_per_node)
        key = (name, spec.ranges, spec.least, spec.gpus, spec.cpus, per_node, noise_scale)
        if (known := _known(self._model)).get(key) is None:
            if len(known) > _KNOWN:
                known.clear()
            known[key] = make(self)
        return cast(T, known[key])

    def _find_options(self) -> list[Size]:
        spec, per_node = self.job.spec, self._per_node
        workers, high = spec.worker_range or (spec.workers, spec.workers)
        high = min(high, max(per_node, _REACH * max(workers, self.most_tried)))
        found = [self.smallest]
        while workers <= high:
            nodes = math.ceil(workers / per_node)
            for size in (self.best(workers, servers) for servers in self._servers(workers)):
                if all(size.rate > 1.01 * other.rate for other in found if other.within(size)):
                    found.append(size)
            if workers == high:
                break
            # One by one, then by halves of a node, and then by ever more whole nodes.
            stride = 1 if nodes == 1 and workers < per_node else max(1, per_node // 2)
            stride = stride if workers < 2 * per_node else per_node * max(1, nodes // 4)
            workers = min(high, (workers // stride + 1) * stride)
        return sorted(found, key=lambda size: size.rate)

    def _servers(self, workers: int) -> list[int]:
        spec = self.job.spec
        low, high = spec.server_range or (spec.servers, spec.servers)
        counts = (0, workers, *(1 << n for n in range(high.bit_length() + 1)))
        return sorted({min(high, max(low, count)) for count in counts})

    @cached_property
    def work(self) -> float:
        """The job's remaining seconds at its smallest size."""
        job, now = self.job, self._view.now
        progress, total = job.progress, total_steps(job)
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
        """The speed relative to the smallest size, less the share of time that a restart costs."""
        plain = size.rate / self.smallest.rate
        ahead = min(self.work / plain, max(HORIZON_SECONDS, 10 * self.restart_seconds))
        return plain * ahead / (ahead + size.restarts * self.restart_seconds)

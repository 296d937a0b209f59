"""The sizes at which an elastic job could run, and what each is worth."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar, cast

from mlsched.model.family import Family
from mlsched.model.job import Job
from mlsched.model.spec import Shape
from mlsched.scheduling.elastic import batches
from mlsched.scheduling.predict import speed
from mlsched.scheduling.predict.remaining import total_steps
from mlsched.scheduling.resources.gpu_types import allowed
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
_KNOWN = 100
T = TypeVar("T")


class Size(NamedTuple):
    shape: Shape
    nodes: int
    gpus: int
    cores: int
    #: Work per second.
    rate: float
    gpu_type: str = ""
    restarts: bool = True
    #: Whether to take this size even if the speed model expects no gain.
    firm: bool = False

    @property
    def units(self) -> int:
        return self.gpus or self.cores

    def within(self, other: "Size") -> bool:
        is_alike = self.gpu_type == other.gpu_type or not self.gpus
        return is_alike and self.gpus <= other.gpus and self.cores <= other.cores


#: The size of a preemptible job that gets no resources in this pass.
PAUSED = Size(Shape(0), 0, 0, 0, 0.0)


@lru_cache(maxsize=256)
def _known(model: speed.SpeedModel) -> dict[object, object]:
    """A cache of results for one speed model. New speeds give a new model, and a new cache."""
    return {}


def needs(job: Job, shape: Shape) -> tuple[int, int]:
    """The GPUs and cores that the job needs in this shape."""
    spec = job.spec
    return shape.workers * spec.gpus, (shape.workers + shape.servers) * (spec.cpus or 1)


def restart_seconds(family: Family) -> float:
    return _STOP_SECONDS + (family.restart_seconds or RESTART_SECONDS)


class Sizes:
    def __init__(
        self, job: Job, view: View, cores: int = 0, gpu_types: Sequence[str] = (), home: str = ""
    ) -> None:
        """`cores` are those of the largest node. Its smallest size is on `home`, of `gpu_types`."""
        self.job, self._view, spec = job, view, job.spec
        self._tasks_per_node = max(1, cores // (spec.cpus or 1))
        self._family = view.family(job)
        self._models = speed.models(self._family.speeds, spec, view.gpu_types)
        kinds = allowed(spec, view.gpu_types) if spec.gpus and not gpu_types else []
        self._types = list(gpu_types) or [kind.name for kind in kinds] or list(self._models)
        self._home = home if home in self._types else self._types[0]
        self._model = self._models[self._home]
        self.tried = self._model.tried
        self.most_tried = max(model.most_workers for model in self._models.values())
        #: What to settle for, from the last down, if a firm size does not fit.
        self.fallbacks: list[Size] = []
        self.restart_seconds = restart_seconds(self._family)
        self._noise_scale = batches.noise_to_come(job, self._model)
        is_bound = self._family.starts_small and not spec.worker_counts and not self._has_run()
        #: The only numbers of workers that it may have, if it has no free choice in its range.
        self._counts = (spec.least.workers,) if is_bound else spec.worker_counts

    def _has_run(self) -> bool:
        return any(attempt.measured for attempt in self.job.attempts)

    def takes_workers(self, count: int) -> bool:
        return not self._counts or count in self._counts

    def per_node(self, gpu_type: str) -> int:
        """How many of its workers fit on a node."""
        kind = self._view.gpu_types.get(gpu_type) if self.job.spec.gpus else None
        return max(1, kind.per_node // self.job.spec.gpus) if kind else self._tasks_per_node

    def _gain(self, shape: Shape) -> float:
        return speed.gain(self.job, shape.batch, self._noise_scale)

    def fitted_rate(self, size: Size) -> float:
        """The rate that the fitted model predicts, ignoring any measurement at this size."""
        return self._gain(size.shape) / self._models[size.gpu_type].fitted(size.shape, size.nodes)

    def has_tried(self, size: Size) -> bool:
        return size.shape[:2] in self._models[size.gpu_type].tried

    def landmarks(self, gpu_type: str) -> Iterator[Size]:
        """Untried sizes worth a trial: doubling workers, with as many, most, or fewest servers."""
        spec = self.job.spec
        low, high = spec.worker_range or (spec.workers, spec.workers)
        fewest, most = spec.server_range or (spec.servers, spec.servers)
        counts = [min(high, low << n) for n in range(math.ceil(math.log2(high / low)) + 1)]
        shapes = [(workers, min(most, max(fewest, workers))) for workers in counts]
        shapes += [(workers, servers) for servers in (most, fewest) for workers in counts[::2]]
        for shape in shapes:
            if self.takes_workers(shape[0]) and shape not in self._models[gpu_type].tried:
                yield self.best(*shape, gpu_type=gpu_type)

    def best(self, workers: int, servers: int, nodes: int = 0, gpu_type: str | None = None) -> Size:
        """The size with these tasks, at the batch size that will make the most progress."""
        spec, gpu_type = self.job.spec, self._home if gpu_type is None else gpu_type
        by_cores = math.ceil((workers + servers) / self._tasks_per_node) if servers else 1
        nodes = nodes or max(by_cores, math.ceil(workers / self.per_node(gpu_type)))
        model, batch = self._models[gpu_type], spec.batch
        if spec.batch_range:
            line = model.line(workers, servers, nodes)
            batch = batches.ideal(spec.batch_range, self._noise_scale, line)
        shape = Shape(workers, servers, batch)
        rate = self._gain(shape) / model.iteration_seconds(shape, nodes)
        return Size(shape, nodes, *needs(self.job, shape), rate, gpu_type)

    def for_now(self, size: Size) -> Shape:
        """The size's shape, with the batch size that makes the most progress at present."""
        model, shape = self._models[size.gpu_type], size.shape
        batch = batches.for_now(self.job, model, shape, size.nodes, is_running=not size.restarts)
        return shape._replace(batch=batch)

    @cached_property
    def current(self) -> Size | None:
        """The running job's size. A batch size is tried for free, so there it may be hopeful."""
        if (attempt := self.job.attempt) is None or attempt.stop:
            return None
        nodes = len({task.allocation.node for task in attempt.tasks})
        size = self.best(*self.job.spec.shape[:2], nodes)
        rate = self._gain(size.shape) / self._model.hoped_seconds(size.shape, nodes)
        return size._replace(rate=rate, restarts=False)

    @cached_property
    def smallest(self) -> Size:
        return self.best(*self.job.spec.least[:2])

    @cached_property
    def unit_rate(self) -> float:
        """The rate of its smallest size on its slowest type of GPU, wherever it is now."""
        return min(self.best(*self.job.spec.least[:2], 0, name).rate for name in self._types)

    @cached_property
    def options(self) -> list[Size]:
        """The useful sizes, slowest first. Each is faster than every size that needs no more."""
        return self.shared("options", Sizes._find_options)

    def shared(self, name: Hashable, make: Callable[["Sizes"], T]) -> T:
        """Cache `make(self)` for all jobs of the family that allow the same sizes."""
        spec = self.job.spec
        nodes = (self._tasks_per_node, *((name, self.per_node(name)) for name in self._types))
        key = (name, spec.ranges, spec.least, self._counts, spec.cpus, nodes, self._noise_scale)
        if (known := _known(self._model)).get(key) is None:
            if len(known) > _KNOWN:
                known.clear()
            known[key] = make(self)
        return cast(T, known[key])

    def _find_options(self) -> list[Size]:
        found = []
        for gpu_type in self._types:
            own = [self.best(*self.job.spec.least[:2], 0, gpu_type)]
            for workers in self._workers(self.per_node(gpu_type)):
                for size in (self.best(workers, s, 0, gpu_type) for s in self._servers(workers)):
                    if all(size.rate > 1.01 * other.rate for other in own if other.within(size)):
                        own.append(size)
            found += own
        return sorted(found, key=lambda size: size.rate)

    def _workers(self, per_node: int) -> Iterator[int]:
        spec = self.job.spec
        workers, high = spec.worker_range or (spec.workers, spec.workers)
        high = min(high, max(per_node, _REACH * max(workers, self.most_tried)))
        if self._counts:
            yield from (count for count in self._counts if count <= max(high, *self._counts[:2]))
            return
        while workers < high:
            yield workers
            # One by one, then by halves of a node, and then by ever more whole nodes.
            stride = 1 if workers < per_node else max(1, per_node // 2)
            if workers >= 2 * per_node:
                stride = per_node * max(1, math.ceil(workers / per_node) // 4)
            workers = (workers // stride + 1) * stride
        yield high

    def _servers(self, workers: int) -> list[int]:
        spec = self.job.spec
        low, high = spec.server_range or (spec.servers, spec.servers)
        counts = (0, workers, *(1 << n for n in range(high.bit_length() + 1)))
        return sorted({min(high, max(low, count)) for count in counts})

    @cached_property
    def work(self) -> float:
        """The job's remaining seconds at its `unit_rate`."""
        job, progress, total = self.job, self.job.progress, total_steps(self.job)
        per_step = progress.work_per_step or (self.most_tried and self._family.work_per_step)
        if total and per_step and (left := total - (progress.step or 0)) >= 0:
            return max(1.0, left * per_step / self.unit_rate)
        ran = job.worker_seconds(self._view.now)
        longer = sorted(r.worker_seconds for r in self._family.runs if r.worker_seconds > ran)
        left = longer[len(longer) // 2] - ran if longer else max(UNKNOWN_SECONDS, ran)
        return max(1.0, left / job.spec.least.workers)

    def seconds_left(self, size: Size) -> float:
        return self.work * self.unit_rate / size.rate + size.restarts * self.restart_seconds

    def speedup(self, size: Size) -> float:
        """The speed relative to its `unit_rate`, less the share of time that a restart costs."""
        plain = size.rate / self.unit_rate
        ahead = min(self.work / plain, max(HORIZON_SECONDS, 5 * self.restart_seconds))
        return plain * ahead / (ahead + size.restarts * self.restart_seconds)

"""A service as a queueing system: the gateway's own rules, with measured times for the work.

The gateway is one server, which each query passes and which every batch keeps busy for a moment.
What it and a load generator on the same cores use of them slows the engines in proportion.
"""

import heapq
import statistics
from itertools import count, cycle
from pathlib import Path
from typing import NamedTuple

from mlsched.errors import BadInput
from mlsched.serving.batcher import Batcher, Piece, Query, Setting, WorkQueue
from mlsched.serving.catalogue import MAX_SIZE
from mlsched.serving.latency import Profile
from mlsched.serving.tuning.search import Rig
from mlsched.serving.tuning.sizes import Sizes
from mlsched.serving.tuning.traffic import LoadResult, Traffic
from mlsched.sim.readers.table import Table

_QUERIES = 3000
FREE = Profile((1,), (0.0,))
_Batch = list[Piece[None]]


class Costs(NamedTuple):
    """CPU time, by the size of a batch for an engine and of a query for the others."""

    engine: Profile
    gateway: Profile = FREE
    #: The gateway's CPU time for each batch.
    batch_seconds: float = 0.0
    generator: Profile = FREE
    #: Time on the device, with the copies to and from it.
    accelerator: Profile | None = None
    #: The times of identical sequential queries, relative to their median.
    jitter: tuple[float, ...] = (1.0,)


def read_profile(path: Path) -> Profile:
    timed: dict[int, list[float]] = {}
    for row in Table.open(path, ["size", "latency_ms"]):
        milliseconds = row.number("latency_ms", 1e-4, 3.6e6)
        timed.setdefault(row.whole("size", 1, MAX_SIZE), []).append(milliseconds / 1000)
    if not (sizes := sorted(timed)):
        raise BadInput(f"{path}: the table has no rows")
    return Profile(tuple(sizes), tuple(statistics.median(timed[size]) for size in sizes))


class SimulatedServer(NamedTuple):
    costs: Costs
    slo_seconds: float
    cores: int
    accelerators: int = 0
    splits: bool = True

    def rig(self, sizes: Sizes, max_size: int) -> Rig:
        return Rig(
            lambda traffic, setting: _Run(self, traffic, setting).finish(),
            lambda rate: _QUERIES / rate,
            sizes,
            self.slo_seconds,
            max_size,
            self.cores,
            self.splits,
            self.accelerators > 0,
        )


class _Run:
    def __init__(self, machine: SimulatedServer, traffic: Traffic, setting: Setting) -> None:
        self._costs, self._traffic, self._setting = machine.costs, traffic, setting
        self._batcher: Batcher[None] = Batcher(
            self._costs.engine, machine.slo_seconds, machine.splits
        )
        self._batcher.cores.engines = machine.cores
        self._idle = {self._batcher.cores: machine.cores}
        if self._costs.accelerator and machine.accelerators:
            work_queue = self._batcher.open_accelerators(self._costs.accelerator)
            self._idle[work_queue] = work_queue.engines = machine.accelerators
        self._slowdown = 1 / max(0.05, 1 - self._busy_beside_engines() / machine.cores)
        self._ends: list[tuple[float, int, float, WorkQueue[None], _Batch]] = []
        self._order, self._jitter = count(), cycle(self._costs.jitter)
        self._now = self._gateway_free_at = 0.0
        self._latencies: list[float] = []

    def _busy_beside_engines(self) -> float:
        """How many cores the gateway and the load generator keep busy."""
        (arrivals, sizes, _), costs = self._traffic, self._costs
        batches = (-(-size // self._setting.batch) for size in sizes)
        seconds = sum(costs.gateway.at(size) + costs.generator.at(size) for size in sizes)
        return (seconds + costs.batch_seconds * sum(batches)) / arrivals[-1] if arrivals else 0.0

    def finish(self) -> LoadResult:
        arrivals, sizes, _ = self._traffic
        for index, size in enumerate(sizes):
            self._work_until(arrivals[index] if arrivals else float("inf"))
            arrived = arrivals[index] if arrivals else max(self._now, self._gateway_free_at)
            self._now = max(self._now, arrived)
            self._use_gateway(self._costs.gateway.at(size))
            query = Query(size, self._setting.batch, None, arrived)
            if work_queue := self._batcher.choose(query, self._setting.threshold):
                work_queue.add(query)
                self._feed(work_queue)
        self._work_until(float("inf"))
        return LoadResult(self._latencies, len(sizes) - len(self._latencies), self._now)

    def _use_gateway(self, seconds: float) -> float:
        self._gateway_free_at = max(self._now, self._gateway_free_at) + seconds
        return self._gateway_free_at

    def _feed(self, work_queue: WorkQueue[None]) -> None:
        work_queue.expire(self._now)
        while self._idle[work_queue] and (batch := work_queue.take()):
            self._idle[work_queue] -= 1
            seconds = work_queue.profile.at(sum(piece.size for piece in batch))
            seconds *= (
                self._slowdown * next(self._jitter) if work_queue is self._batcher.cores else 1
            )
            began = self._use_gateway(self._costs.batch_seconds)
            # The gateway shares the engines' cores, so the slowdown already counts this time.
            end = began - self._costs.batch_seconds + seconds
            heapq.heappush(self._ends, (end, next(self._order), self._now, work_queue, batch))

    def _work_until(self, moment: float) -> None:
        while self._ends and self._ends[0][0] <= moment:
            self._now, _, began, work_queue, batch = heapq.heappop(self._ends)
            work_queue.finish(batch, self._now - began)
            self._idle[work_queue] += 1
            for query in (piece.query for piece in batch):
                query.unfinished -= 1
                if not query.unfinished:
                    beside = self._costs.generator.at(query.size) + self._costs.batch_seconds
                    self._latencies.append(self._now + beside - query.at)
            self._feed(work_queue)

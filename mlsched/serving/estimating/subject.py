"""Estimating one model at any batch size, and turning the estimates into a profile for planning."""

import math
from collections.abc import Iterator

from mlsched.serving.engine import tracing
from mlsched.serving.engine.model import Model
from mlsched.serving.estimating.devices import CORE, GPU, Device
from mlsched.serving.estimating.estimator import Estimate, estimate
from mlsched.serving.estimating.graph import Graph, Walk
from mlsched.serving.latency import doublings
from mlsched.serving.packing import ProfilePoint, is_core

BATCHES = doublings(128)
#: Percents of a device that a replica may be held to, where it could use more.
SHARES = (80, 66, 50, 40, 33, 25, 20, 15, 10, 5)
#: The time for a batch to reach an engine over TCP and come back.
HANDOVER_MS = 0.5
MEMORY_MARGIN = 1.1


class Subject:
    def __init__(self, model: Model) -> None:
        self._model, self._graph = model, Graph(tracing.trace(model), not model.program)
        self._walks: dict[int, Walk] = {}
        #: Set for an export with a fixed batch size, which is served in padded calls of that size.
        self.fixed_items = self._graph.fixed_items if model.program else None

    def _walk(self, items: int) -> Walk:
        if items not in self._walks:
            is_open = self._graph.fixed_items is None
            graph = self._graph if is_open else Graph(tracing.trace(self._model, items), True)
            self._walks[items] = graph.walk(items)
        return self._walks[items]

    def estimate(self, batch: int, device: Device) -> Estimate:
        items = self.fixed_items or min(batch, self._model.bounds[1])
        one, calls = estimate(self._walk(items), device), math.ceil(batch / items)
        path = calls * one.critical_path_seconds
        return one._replace(seconds=calls * one.seconds, critical_path_seconds=path)


def process_mib(device: Device) -> float:
    return (CORE if is_core(device.name) else GPU).process_mib


def _points(subject: Subject, device: Device) -> Iterator[ProfilePoint]:
    own_mib = process_mib(device)
    for batch in BATCHES:
        found = subject.estimate(batch, device)
        memory = 100 * (MEMORY_MARGIN * found.peak_bytes / 2**20 + own_mib) / device.memory_mib
        full = math.ceil(found.compute)
        for share in full, *(share for share in SHARES if share < full):
            latency = 1000 * found.latency_seconds(share / 100) * (1 + found.error) + HANDOVER_MS
            yield ProfilePoint(
                device.name, batch, round(latency, 3), share, math.ceil(100 * memory) / 100
            )


def profile(subject: Subject, device: Device, slo_ms: float) -> list[ProfilePoint]:
    """The points that fit and meet the target. The first always stays, to explain a shortfall."""
    first, *rest = _points(subject, device)
    return [first, *(p for p in rest if p.latency_ms <= slo_ms and p.memory <= 100)]

"""The ways in which a model can meet its target, and how much of its rate each carries."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from mlsched.serving.packing import Demand, DeviceType, ProfilePoint

#: The share of requests that may be late, as targets are for the 95th percentile.
LATE = 0.05


class ReplicaOption(NamedTuple):
    #: Percent of a device. An option that relies on having no neighbours takes 100.
    compute: float
    memory: float
    rate: float
    #: Positions in the problem.
    model: int
    kind: int
    point: ProfilePoint
    wait_ms: float
    latency_ms: float
    #: The memory that it does not need beside another model with the same `engine_key`.
    saving: float = 0.0
    engine_key: Hashable = None

    @property
    def size(self) -> float:
        return max(self.compute, self.memory) / 100


def fitting(demand: Demand, device: DeviceType) -> Iterator[ProfilePoint]:
    for point in demand.profile:
        if point.device == device.name and max(point.compute, point.memory) <= 100:
            yield point


def wait_ms(demand: Demand, point: ProfilePoint) -> float:
    """The time for a batch to fill. A model has one queue, so that fills at the whole rate."""
    return 1000 * (point.batch - 1) / demand.rate


def _usable_share(rate: float, most: float, slack_seconds: float) -> float:
    """How busy replicas that each answer `most` a second may be, with random arrivals.

    The chance of having to wait is Sakasegawa's (1977), and the tail of the wait is that of an
    M/D/c queue in heavy traffic.
    """
    low, high = 0.0, 1.0
    for _ in range(20):
        capacity = rate / (share := (low + high) / 2)
        waits = share ** (math.sqrt(2 * max(1, capacity / most) + 2) - 1)
        if waits * math.exp(-2 * (capacity - rate) * slack_seconds) <= LATE:
            low = share
        else:
            high = share
    return low


def options_on(
    demand: Demand, model: int, devices: Sequence[DeviceType], kind: int
) -> list[ReplicaOption]:
    """A model's options on one kind of device, smallest first, without dominated ones."""
    found = []
    for point in fitting(demand, devices[kind]):
        # Neighbours are taken to fill the device, so no later placement can spoil an earlier one.
        slowdown = 1 + devices[kind].interference / 100 * (1 - point.compute / 100)
        wait = wait_ms(demand, point)
        for compute, memory, factor in (point.compute, point.memory, slowdown), (100, 100, 1):
            latency = point.latency_ms * factor
            if (slack := demand.slo_ms - wait - latency) >= -1e-9:
                most = 1000 * point.batch / latency
                rate = most * _usable_share(demand.rate, most, max(0, slack) / 1000)
                option = ReplicaOption(compute, memory, rate, model, kind, point, wait, latency)
                saving = demand.merged_saving.get(point.device, 0.0)
                if 0 < saving < memory < 100:
                    key = demand.engine_key(point.device, point.batch, point.compute, latency)
                    option = option._replace(saving=saving, engine_key=key)
                found.append(option)
    kept: list[ReplicaOption] = []
    for option in sorted(found, key=lambda o: (o.compute, o.memory, -o.rate)):
        enough = min(option.rate, demand.rate)
        if not any(other.memory <= option.memory and other.rate >= enough for other in kept):
            kept.append(option)
    return kept


def memory_beside(option: ReplicaOption, others: Sequence[ReplicaOption]) -> float:
    """What a replica adds to a device. It joins an engine of its kin that lacks its model."""
    if not option.saving:
        return option.memory
    models = [other.model for other in others if other.engine_key == option.engine_key]
    engines = max(map(models.count, models), default=0)
    return option.memory - option.saving * (models.count(option.model) < engines)

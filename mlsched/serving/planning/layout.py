"""A plan in the making: devices with replicas on them, and what each model still needs."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from mlsched.errors import BadInput
from mlsched.serving.packing import Problem
from mlsched.serving.planning.options import ReplicaOption, memory_beside, options_on

MAX_DEVICES = 20_000
#: What sums of shares and rates may be off by.
ROUNDING = 1e-9


class PlannedDevice(NamedTuple):
    kind: int
    replicas: tuple[ReplicaOption, ...]

    @property
    def free(self) -> tuple[float, float]:
        compute = memory = 100 + ROUNDING
        for place, replica in enumerate(self.replicas):
            compute -= replica.compute
            memory -= (
                memory_beside(replica, self.replicas[:place]) if replica.saving else replica.memory
            )
        return compute, memory


class Choices:
    """The fixed inputs of a search. Models and kinds of device are identified by position."""

    def __init__(self, problem: Problem) -> None:
        self.problem, devices = problem, problem.devices
        self.prices = [device.price for device in devices]
        self.rates = [demand.rate for demand in problem.models]
        #: By model and kind.
        self.options = [
            [
                options_on(demand, model, devices, kind) if device.count != 0 else []
                for kind, device in enumerate(devices)
            ]
            for model, demand in enumerate(problem.models)
        ]
        self.servable = [model for model, own in enumerate(self.options) if any(own)]
        #: Each model's option with the least cost per request, if devices were divisible.
        self.cheapest = {
            model: min((o for own in self.options[model] for o in own), key=self.unit_cost)
            for model in self.servable
        }

    def useful(self, option: ReplicaOption) -> float:
        return min(option.rate, self.rates[option.model])

    def weight(self, kind: int) -> float:
        """The kind's price, kept above 0 because a free device can still run out."""
        return self.prices[kind] + 1e-6

    def unit_cost(self, option: ReplicaOption) -> float:
        return self.weight(option.kind) * option.size / self.useful(option)

    def orders(self) -> tuple[list[int], list[int]]:
        """Two orders of the models: large replicas first, which packs best; and cheap requests
        first, for when devices run out."""
        cheapest = self.cheapest
        return (
            sorted(cheapest, key=lambda model: -cheapest[model].size),
            sorted(cheapest, key=lambda model: self.unit_cost(cheapest[model])),
        )


class Layout:
    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.devices: list[PlannedDevice] = []
        #: How many options have been weighed. Unlike a clock, this is equal on every machine.
        self.effort = 0
        #: Each model's unserved rate. Negative where there is more than enough.
        self.needs = list(choices.rates)
        self.left = [math.inf if d.count is None else d.count for d in choices.problem.devices]

    def need(self, model: int) -> float:
        return max(0, self.needs[model] - ROUNDING * self.choices.rates[model])

    def short(self) -> list[int]:
        return [model for model in self.choices.servable if self.need(model)]

    def _count(self, device: PlannedDevice, sign: int) -> None:
        self.left[device.kind] -= sign
        for replica in device.replicas:
            self.needs[replica.model] -= sign * replica.rate

    def add(self, device: PlannedDevice) -> None:
        if len(self.devices) >= MAX_DEVICES:
            raise BadInput(f"the plan would pass the limit of {MAX_DEVICES:,} devices")
        self.devices.append(device)
        self._count(device, +1)

    def put(self, position: int, device: PlannedDevice) -> None:
        self._count(self.devices[position], -1)
        self.devices[position] = device
        self._count(device, +1)

    def add_copies(self, device: PlannedDevice) -> None:
        """Add the device, and further copies while all their replicas would be fully used."""
        carried: defaultdict[int, float] = defaultdict(float)
        for replica in device.replicas:
            carried[replica.model] += replica.rate
        copies = min(self.need(model) // rate for model, rate in carried.items())
        for _ in range(max(1, int(min(copies, self.left[device.kind])))):
            self.add(device)

    def remove(self, position: int) -> PlannedDevice:
        """Remove and return a device. The last device takes its position."""
        devices = self.devices
        devices[position], devices[-1] = devices[-1], devices[position]
        self._count(device := devices.pop(), -1)
        return device

    def without_spares(self, device: PlannedDevice) -> PlannedDevice:
        """Drop the replicas that would be idle if this device were added to the layout."""
        needs, kept = {r.model: self.need(r.model) for r in device.replicas}, []
        for replica in sorted(device.replicas, key=lambda r: (-r.rate, r.model)):
            if needs[replica.model] > 0:
                needs[replica.model] -= replica.rate
                kept.append(replica)
        return PlannedDevice(device.kind, tuple(kept))

    def failing(self, models: Iterable[int]) -> tuple[int, float]:
        """How many models get nothing (counted for the cost goal only), and the unserved rate."""
        rates, starved, unserved = self.choices.rates, 0, 0.0
        for model in models:
            unserved += (need := self.need(model))
            starved += need > rates[model] * (1 - 1e-6)
        return starved * (self.choices.problem.goal == "cost"), round(unserved, 6)

    def cost(self, devices: Iterable[PlannedDevice]) -> float:
        return round(sum(self.choices.prices[device.kind] for device in devices), 9)

    def score(self) -> tuple[int, float, float, int]:
        """Lower is better."""
        return *self.failing(self.choices.servable), self.cost(self.devices), len(self.devices)

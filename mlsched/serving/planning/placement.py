"""Two ways to place replicas: a device for each replica, and replicas for one device."""

import math
import random
from collections.abc import Iterable, Mapping

import numpy as np

from mlsched.serving.packing import MOST_ON_A_DEVICE
from mlsched.serving.planning.layout import MAX_DEVICES, Choices, Layout, PlannedDevice
from mlsched.serving.planning.options import ReplicaOption, memory_beside


def best_fit(choices: Choices, models: Iterable[int], memory_weight: float) -> Layout:
    """Place each model's cheapest replicas, each on the open device that it leaves fullest. A
    replica's size is its compute plus `memory_weight` times its memory."""
    layout = Layout(choices)
    # Parallel to `layout.devices`. A device that takes no more replicas has the kind -1.
    kinds, computes, memories = np.zeros((3, MAX_DEVICES))

    def place(option: ReplicaOption) -> bool:
        at = len(layout.devices)
        compute, memory = computes[:at] - option.compute, memories[:at] - option.memory
        fits = np.flatnonzero((kinds[:at] == option.kind) & (compute >= 0) & (memory >= 0))
        if len(fits):
            at = int(fits[(compute[fits] + memory_weight * memory[fits]).argmin()])
            layout.put(at, PlannedDevice(option.kind, (*layout.devices[at].replicas, option)))
        elif layout.left[option.kind]:
            layout.add(PlannedDevice(option.kind, (option,)))
        else:
            return False
        device = layout.devices[at]
        kinds[at] = device.kind if len(device.replicas) < MOST_ON_A_DEVICE else -1
        computes[at], memories[at] = device.free
        return True

    def price(option: ReplicaOption) -> float:
        size = option.compute + memory_weight * option.memory
        return choices.weight(option.kind) * size / min(option.rate, layout.need(option.model))

    for model in models:
        options = [option for own in choices.options[model] for option in own]
        while layout.need(model) and any(map(place, sorted(options, key=price))):
            pass
    return layout


def fill(
    layout: Layout,
    device: PlannedDevice,
    worths: Mapping[int, float],
    draw: random.Random | None = None,
) -> tuple[float, PlannedDevice]:
    """Add replicas of these models greedily, by worth for size. Returns the worth and the device.

    Size is relative to what is still free, so a device that is short of compute gets a memory-heavy
    model next.
    """
    needs = {model: need for model in worths if (need := layout.need(model))}
    options = [o for model in needs for o in layout.choices.options[model][device.kind]]
    (compute, memory), replicas, total = device.free, list(device.replicas), 0.0
    single = max(
        ((worths[o.model] * min(o.rate, needs[o.model]), o) for o in options if not replicas),
        default=None,
    )
    luck = [(o, worths[o.model] * (1 + 0.3 * draw.random() if draw else 1)) for o in options]
    while len(replicas) < MOST_ON_A_DEVICE:
        luck = [
            (o, worth)
            for o, worth in luck
            if o.compute <= compute and o.memory - o.saving <= memory and needs[o.model] > 0
        ]
        best, highest = None, 0.0
        layout.effort += 1 + len(luck)
        for o, worth in luck:
            if (taken := memory_beside(o, replicas) if o.saving else o.memory) > memory:
                continue
            size = math.hypot(o.compute / compute, taken / memory)
            if (merit := worth * min(o.rate, needs[o.model]) / size) > highest:
                best, highest = o, merit
        if best is None:
            break
        total += worths[best.model] * min(best.rate, needs[best.model])
        needs[best.model] -= best.rate
        compute, memory = compute - best.compute, memory - memory_beside(best, replicas)
        replicas.append(best)
    if single and single[0] > total:
        return single[0], PlannedDevice(device.kind, (single[1],))
    return total, PlannedDevice(device.kind, tuple(replicas))

"""From the steps of a graph to a model's latency, compute share and peak memory."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mlsched.serving.estimating.devices import CORE, GPU, Device
from mlsched.serving.estimating.regression import Floats
from mlsched.serving.packing import is_core

if TYPE_CHECKING:
    from mlsched.serving.estimating.graph import Step, Walk

#: The relative error of summing operators that were timed alone, and that of a roofline.
MODEL_ERROR, ROOFLINE_ERROR = 0.1, 1.0
#: The relative error of an unknown operator's time, and a fixed error that each such one adds.
UNKNOWN_FACTOR, UNKNOWN_ERROR = 10.0, 0.1


class Estimate(NamedTuple):
    #: For each operator: its time, and the part of the device that it keeps busy.
    seconds: Floats
    shares: Floats
    #: The latency if every branch ran as soon as its inputs were ready.
    critical_path_seconds: float
    compute: float
    weight_bytes: int
    peak_bytes: int
    #: The usual relative error of the latency.
    error: float
    unknown: list[str]

    def latency_seconds(self, share: float = 1.0) -> float:
        """The latency with operators in sequence. One that needs more than `share` is slowed."""
        return float((self.seconds * np.maximum(1, self.shares / share)).sum())


def overlap(steps: Sequence["Step"], seconds: Floats, shares: Floats) -> tuple[float, float]:
    """The critical path's length, and the peak sum of shares, if each step starts as soon as its
    parents have ended."""
    ends: list[float] = []
    changes = []
    for step, time, share in zip(steps, seconds.tolist(), shares.tolist(), strict=True):
        start = max((ends[parent] for parent in step.parents), default=0.0)
        ends.append(start + time)
        changes += [(start, share), (start + time, -share)]
    busy = np.cumsum([0, *(change for _, change in sorted(changes))])
    return max(ends, default=0.0), float(busy.max())


def peak_bytes(walk: "Walk", scratch: Floats) -> int:
    held = peak = 0.0
    for step, extra in zip(walk.steps, scratch.tolist(), strict=True):
        peak = max(peak, (held := held + step.new_bytes) + extra)
        held -= step.freed_bytes
    return walk.weight_bytes + walk.input_bytes + int(peak)


def _cold_seconds(steps: Sequence["Step"], device: Device) -> Floats:
    """Each step's extra time to read weights, which were cached when it was timed alone."""
    sizes, reading = [step.weight_bytes for step in steps], device.reading
    if not reading:
        return np.zeros(len(steps))
    together = reading.at(min(sum(sizes), reading.sizes[-1]))
    return np.array([n * max(0, together - reading.at(n)) if n else 0 for n in sizes])


def estimate(walk: "Walk", device: Device) -> Estimate:
    steps, is_cpu = walk.steps, is_core(device.name)
    flops = np.array([step.work.flops for step in steps]) / (device.tflops * 1e12)
    traffic = np.array([step.work.traffic_bytes for step in steps]) / (device.bandwidth_gb_s * 1e9)
    roofline = np.maximum(flops, traffic)
    seconds = roofline + (CORE if is_cpu else GPU).launch_seconds
    scratch, errors = np.zeros(len(steps)), np.full(len(steps), ROOFLINE_ERROR)
    families = defaultdict(list)
    for position, step in enumerate(steps):
        families[step.work.family].append(position)
    for family, positions in families.items():
        if regressor := device.regressors.get(family):
            works = [steps[position].work for position in positions]
            seconds[positions], scratch[positions] = regressor.predict(works)
            errors[positions] = regressor.error
    seconds += _cold_seconds(steps, device)
    # A core runs one operator at a time, however small.
    shares = np.ones(len(steps)) if is_cpu else (roofline / seconds).clip(max=1)
    path, busy = overlap(steps, seconds, shares)
    unknown = sorted({step.unknown for step in steps if step.unknown})
    errors[[bool(step.unknown) for step in steps]] = UNKNOWN_FACTOR
    error = float(errors @ seconds / seconds.sum()) if steps else 0.0
    error = float(np.hypot(error, MODEL_ERROR)) + UNKNOWN_ERROR * len(unknown)
    compute, peak = 100 * min(1, max(0.01, busy)), peak_bytes(walk, scratch)
    return Estimate(seconds, shares, path, compute, walk.weight_bytes, peak, error, unknown)

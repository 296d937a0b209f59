"""Timing operators on the device at hand, and fitting their regressors."""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import psutil
import torch
from torch.profiler import ProfilerActivity
from torch.utils import _pytree as pytree

from mlsched.serving.estimating import calls
from mlsched.serving.estimating.devices import Device
from mlsched.serving.estimating.probes import Probes, TooLarge
from mlsched.serving.estimating.regression import Timing, fit
from mlsched.serving.estimating.work import VIEW, Call, OperatorWork, work_of
from mlsched.serving.latency import Profile

#: Every family gets at least so many samples, however short the time.
_FEWEST_TURNS = 3
#: Fitting takes the cube of the number of samples.
_MOST_TURNS = 100
#: A probe may be as large as the device's fastest operator does in this time.
_LONGEST_SECONDS = 0.04
_MOST_BYTES = 400 << 20
_REPEAT_SECONDS = 0.008


def peak_allocated(run: Callable[[], object], device: str = "cpu") -> int:
    """The most bytes that torch holds during a call, beyond what it held before."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    record: Any = profiler.profiler
    events = sorted(record.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate((e.nbytes() for e in events if e.name() == "[memory]"), initial=0))


def _wait(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def _seconds(run: Callable[[], object], device: str, times: int = 1) -> float:
    """Time one call. On a GPU, calls are queued back to back, as they are in a model."""
    _wait(device)
    began = time.perf_counter()
    for _ in range(times):
        run()
    _wait(device)
    return (time.perf_counter() - began) / times


def _describe(operator: Any, args: tuple[Any, ...]) -> tuple[Call, OperatorWork]:
    """Describe a call on meta tensors, so that a probe that is too large costs nothing."""
    args = pytree.tree_map_only(
        torch.Tensor,
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"),
        args,
    )
    name, named = calls.name_of(operator), calls.named_arguments(operator, args, {})
    if name in ("lstm", "gru"):  # on tensors without data these unroll, which takes seconds
        width = named["params"][1].shape[1] * (1 + named["bidirectional"])
        result = args[0].new_empty(*args[0].shape[:2], width), named["hx"]
    else:
        result = operator(*args)
    call = calls.call(
        name, named, result, lambda v: calls.operand(v) if isinstance(v, torch.Tensor) else v
    )
    return call, work_of(call, calls.is_pointwise(operator)) or VIEW


class _Layer(torch.nn.Module):
    """In a model, an operator also bears the cost of the Python around it.

    Models call it through torch's own functions, which is cheaper than through `torch.ops`.
    """

    def __init__(self, operator: Any) -> None:
        super().__init__()
        name, homes = calls.name_of(operator), (torch, torch._C._nn, torch.Tensor)
        self.forward = next(getattr(home, name) for home in homes if hasattr(home, name))


def _sample(probes: Probes, kind: Any, device: str, most_flops: float) -> Timing:
    while True:
        try:
            operator, make = probes.make(kind)
        except TooLarge:
            continue
        call, work = _describe(operator, args := make())
        # Operators other than products do far less in a second.
        limit = most_flops / (1 if work.flops > 8 * work.traffic_bytes else 8)
        if work.flops <= limit and work.traffic_bytes <= _MOST_BYTES:
            break
    results = 0 if call.name.endswith("_") else sum(each.nbytes for each in call.outputs)
    scratch = max(0, peak_allocated(lambda: operator(*args), device) - results)
    layer, timings = _Layer(operator), list[float]()
    while len(timings) < 15 and sum(timings) < _REPEAT_SECONDS:
        run = partial(layer, *make())  # with other ids, if it looks any up
        probes.run_others()
        timings.append(_seconds(run, device, 1 if device == "cpu" else 10))
    settled = timings[len(timings) // 2 :]
    return Timing(work, statistics.median_low(settled), scratch)


def _reading(device: str) -> Iterator[tuple[int, float]]:
    """Yield (bytes of weights, seconds per byte) for chains of small, memory-bound layers."""
    layers = torch.rand(1024, 256, 256, device=device).unbind()
    given = torch.rand(1, 256, device=device)
    for count in 1, 2, 4, 16, 32, 64, 128, 256, 1024:

        def run(chain: tuple[torch.Tensor, ...] = layers[:count]) -> None:
            for weight in chain:
                torch.nn.functional.linear(given, weight)

        size = count * layers[0].nbytes
        yield size, statistics.median(_seconds(run, device) for _ in range(9)) / size


def _peaks(device: str) -> tuple[float, float]:
    """The device's peak flops and bytes per second."""
    square = torch.rand([1024 if device == "cpu" else 8192] * 2, device=device)
    one, other = torch.rand(2, 32 << 20, device=device)
    product = min(_seconds(lambda: square @ square, device) for _ in range(4))
    copy = min(_seconds(lambda: one.copy_(other), device) for _ in range(4))
    return 2 * len(square) ** 3 / product, 2 * one.nbytes / copy


def name_of(device: str) -> str:
    return device if device == "cpu" else torch.cuda.get_device_name(device)


def calibrate(device: str, name: str, seconds: float, show: Callable[[float], None]) -> Device:
    """Calibrate a GPU or one CPU core. `show` is called with the share that is done."""
    torch.set_num_threads(1)
    began, samples, readings = time.monotonic(), defaultdict(list), defaultdict(list)
    with torch.inference_mode():
        (flops, bandwidth), probes = _peaks(device), Probes(device)
        for turn in range(_MOST_TURNS):
            if (done := (time.monotonic() - began) / seconds) >= 1 and turn >= _FEWEST_TURNS:
                break
            show(min(1, max(done, turn / _MOST_TURNS)))
            for kind in probes.turn():
                sample = _sample(probes, kind, device, flops * _LONGEST_SECONDS)
                samples[sample.work.family].append(sample)
            for size, each in _reading(device) if turn % 10 == 0 else ():
                readings[size].append(each)
    if device == "cpu":
        memory = psutil.virtual_memory().total // (os.cpu_count() or 1)
    else:
        memory = torch.cuda.get_device_properties(device).total_memory
    regressors = {family: fit(own) for family, own in sorted(samples.items())}
    reading = Profile(tuple(readings), tuple(map(statistics.median, readings.values())))
    return Device(name, flops / 1e12, bandwidth / 1e9, memory >> 20, regressors, reading)

"""The estimator against measured latency and memory, on models that calibration never saw.

    python benchmarks/estimates.py [MODEL ...]

It calibrates in a scratch folder, unless MLSCHED_HOME is set.
"""

import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from harness import cli
from torch.profiler import ProfilerActivity, profile
from torch.utils import _pytree as pytree

from mlsched.serving.engine import sources
from mlsched.serving.engine.model import Model
from mlsched.serving.engine.order import Order
from mlsched.serving.estimating import devices
from mlsched.serving.estimating.subject import Subject
from mlsched.serving.latency import doublings

_OWN = "resnet18 vgg11 mobilenet_v2 inception lstm_tagger gru_speech bert_mini vit_tiny gpt_small"
MODELS = [f"{Path(__file__).with_name('architectures.py')}:{name}" for name in _OWN.split()]
MODELS += ["dlrm-rmc1", "dlrm-rmc3", "wnd", "din", "dien"]
BATCHES, ROUNDS = doublings(128), 3


def call(model: Model, batch: int) -> Any:
    """With items drawn afresh from the example, so that lookups do not find theirs in a cache."""
    inputs = model.args, model.kwargs
    items = torch.randint(len(pytree.tree_leaves(inputs)[0]), (batch,))
    args, kwargs = pytree.tree_map(lambda tensor: tensor[items], inputs)
    return partial(model.module, *args, **kwargs)


def latency(model: Model, batch: int) -> float:
    call(model, batch)()
    timings: list[float] = []
    while not timings or (sum(timings) < 0.15 and len(timings) < 50):
        run, began = call(model, batch), time.perf_counter()
        run()
        timings.append(time.perf_counter() - began)
    return statistics.median(timings)


def memory(model: Model, batch: int) -> tuple[int, int]:
    """Its weights, and the peak of all else by the allocator's own record."""
    run = call(model, batch)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    inputs = sum(tensor.nbytes for tensor in pytree.tree_leaves((run.args, run.keywords)))
    held = [*run.func.parameters(), *run.func.buffers()]
    return sum(tensor.nbytes for tensor in held), inputs + peak


def percent(errors: list[float]) -> str:
    return f"{statistics.median(map(abs, errors)):.1%}"


def main(names: list[str]) -> None:
    os.environ["KINETO_LOG_LEVEL"] = "6"
    torch.set_num_threads(1)
    device, errors, slowest = devices.find("cpu", {}), defaultdict[str, list[float]](list), 0.0
    print("model: median error of latency, peak memory, memory without weights; latency by batch")
    for name in names:
        model = sources.load(Order(name))
        subject, own = Subject(model), defaultdict[str, list[float]](list)
        with torch.inference_mode():
            rounds = [[latency(model, batch) for batch in BATCHES] for _ in range(ROUNDS)]
            memories = [memory(model, batch) for batch in BATCHES]
        for batch, (weights, rest), *timings in zip(BATCHES, memories, *rounds, strict=True):
            began = time.perf_counter()
            found = subject.estimate(batch, device)
            slowest = max(slowest, time.perf_counter() - began)
            own["latency"].append(found.latency_seconds() / statistics.median(timings) - 1)
            own["memory"].append(found.peak_bytes / (weights + rest) - 1)
            own["rest"].append((found.peak_bytes - found.weight_bytes) / rest - 1)
            errors["stated"].append(found.error)
        print(
            f"{name.rpartition(':')[2]:13}", *map(percent, own.values()), *found.unknown, end="; "
        )
        print(*(f"{error:+.0%}" for error in own["latency"]), flush=True)
        for kind, values in own.items():
            errors[kind] += values
    for kind, values in errors.items():
        sizes = sorted(map(abs, values))
        print(f"{kind}: median {percent(values)}, p90 {sizes[len(sizes) * 9 // 10]:.1%}", end="")
        print(f", worst {sizes[-1]:.1%}")
    print(f"the slowest estimate took {1000 * slowest:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="mlsched-bench-") as folder:
        if os.environ.setdefault("MLSCHED_HOME", folder) == folder:
            cli("calibrate")
        main(sys.argv[1:] or MODELS)

"""Services on this machine's cores: tuned against a full sweep, the static setting, FastAPI and
the simulation; what the gateway adds; and what happens when engines die or the load is too much.

    python benchmarks/serving.py [MODEL...]
"""

import json
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import fastapi_baseline as baseline
import numpy as np
import psutil
import torch
from harness import cli, cluster
from services import SIZES, TARGETS_MS, served

from mlsched.serving import models
from mlsched.serving.batcher import Setting
from mlsched.serving.latency import doublings
from mlsched.serving.tuning import traffic
from mlsched.serving.tuning.generator import Generator
from mlsched.serving.tuning.live import LiveService
from mlsched.serving.tuning.search import RUNS, Search
from mlsched.serving.tuning.simulation import SimulatedServer

MODELS = ("dlrm-rmc1", "dlrm-rmc3", "din")
SCALE, STAGES, FRESH_SECONDS, FAULT_SECONDS = 0.1, 3, 20, 20
Rates = dict[Setting, float]


def steal() -> tuple[float, float]:
    """The time that the host has given to others, and all time."""
    times = psutil.cpu_times()
    return times.steal, sum(times)


def sweep(service: LiveService, rivals: dict[Setting, Generator], also: Setting) -> list[Rates]:
    """Throughputs, live and simulated. All take turns, as the machine's speed drifts."""
    status = service.status

    def run(queries: traffic.Traffic, setting: Setting) -> traffic.LoadResult:
        if setting in rivals:
            return rivals[setting].run(queries)
        return service.generator.run(queries, setting)

    seconds = max(1.0, 10 * status.slo_seconds)
    live = Search(service.rig(SIZES, 1)._replace(run=run, seconds=lambda rate: seconds))
    live.race([also])
    live.race(list({also, *map(Setting, doublings(status.max_size))}), RUNS // 2)
    first = {setting: worth.rate for setting, worth in sorted(live.measured.items())}
    close = [s for s, rate in first.items() if s == also or rate > max(first.values()) / 2]
    stages: tuple[list[list[float]], list[list[float]]] = [], []
    for _ in range(STAGES):
        live.race([*close, *rivals])
        stages[0].append([live.measured[setting].rate for setting in (*close, *rivals)])
        costs = service.measure_costs(SIZES)
        simulated = Search(
            SimulatedServer(costs, status.slo_seconds, status.cores).rig(SIZES, 1024)
        )
        simulated.race(close)
        stages[1].append([simulated.measured[setting].rate for setting in close])
    means = [dict(zip((*close, *rivals), np.mean(each, 0), strict=False)) for each in stages]
    return [first | means[0], means[1]]


def compare(name: str, service: LiveService) -> float:
    """Returns the highest throughput within the target."""
    began = time.monotonic()
    tuned = json.loads(cli("tune", name, "--json"))
    batch, rate, static = tuned["batch_size"], tuned["rate"], tuned["static_batch_size"]
    print(f"  tuned in {time.monotonic() - began:.0f} s: batch size {batch} at {rate:.0f}/s")
    flags = f"--rate={rate}", f"--duration={FRESH_SECONDS}", "--seed=7", "--json"
    fresh = json.loads(cli("load", name, *flags))
    print("  fresh run: p95 {p95_ms:.1f} ms, {shed} of {sent} shed, holds: {holds}".format(**fresh))
    layouts = {Setting(0, n): layout for n, layout in enumerate(baseline.layouts(tuned["cores"]))}
    with ExitStack() as stack:
        endpoints = [
            stack.enter_context(baseline.started(name, SCALE, x)) for x in layouts.values()
        ]
        rivals = [Generator(each, service.status.signature, service.example) for each in endpoints]
        before = steal()
        rates, simulated = sweep(service, dict(zip(layouts, rivals, strict=True)), Setting(batch))
    stolen, passed = np.subtract(steal(), before)
    own = {setting.batch: found for setting, found in rates.items() if setting not in layouts}
    print(f"  sweep, with {stolen / passed:.1%} of the time stolen by the host:")
    print("   ", ", ".join(f"{size}: {found:.0f}" for size, found in own.items()))
    share = own[batch] / max(own.values())
    print(f"  tuned {own[batch]:.0f}/s, {share:.0%} of the best; static {own[static]:.0f}/s")
    for setting, layout in layouts.items():
        print(f"  FastAPI, {layout}: {rates[setting]:.0f}/s")
    for setting, found in simulated.items():
        error = found / rates[setting] - 1
        print(f"  simulated, batch size {setting.batch}: {found:.0f}/s, {error:+.0%} on live")
    return own[batch]


def overhead(name: str, service: LiveService) -> None:
    """The whole round trip, with the client's part, less a direct call. They take turns."""
    module, example = models.build(name, SCALE)
    for size in (1, 32, 164):
        direct, served, starts = [], [], np.random.default_rng(0)
        for _ in range(10):
            queries = traffic.one_by_one(20, np.array([size]), 0)
            served += service.generator.run(queries, Setting(size)).latencies
            for start in starts.integers(len(example[0]) - size, size=20):
                inputs = [tensor[start : start + size] for tensor in example]
                began = time.perf_counter()
                with torch.inference_mode():
                    module(*inputs)
                direct.append(time.perf_counter() - began)
        took, alone = (1000 * statistics.median(times) for times in (served, direct))
        kib = sum(tensor.nbytes for tensor in inputs) >> 10
        print(f"  size {size}, {kib} KiB: p50 {took:.2f} ms, {took - alone:+.2f} on a direct call")


def under_load(
    service: LiveService, rate: float, each_second: Callable[[], None]
) -> traffic.LoadResult:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(1):
            each_second()

    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(repeat)
        try:
            return service.generator.run(traffic.poisson(rate, FAULT_SECONDS, SIZES, 1))
        finally:
            done.set()
            beside.result()


def faults(service: LiveService, rate: float) -> None:
    killed: list[int] = []

    def kill() -> None:
        killed.append(service.read_status().engines[0].pid)
        os.kill(killed[-1], signal.SIGKILL)

    result = under_load(service, rate / 2, kill)
    print(
        f"  {len(killed)} engines killed: {result.failed} of {result.sent} lost, {result.shed} shed"
    )
    gateway = psutil.Process(service.read_status().engines[0].pid).parents()[1]
    processes, sizes = [gateway, *gateway.children(recursive=True)], []
    result = under_load(
        service, 2 * rate, lambda: sizes.append(sum(p.memory_info().rss for p in processes) >> 20)
    )
    slo = service.status.slo_seconds
    ranks = ", ".join(f"p{rank} {result.percentile(rank) / slo:.2f}" for rank in (95, 99, 100))
    late = sum(latency > 2 * slo for latency in result.latencies)
    print(
        f"  at twice the rate: {len(result.latencies) / result.seconds:.0f}/s answered, "
        f"{result.failed} lost; {ranks} times the target, and {late} of {len(result.latencies)} "
        f"beyond twice; memory {max(sizes[5:]) - sizes[4]:+d} MiB after the first 5 s"
    )
    private = sum(process.memory_full_info().pss for process in processes) >> 20
    print(f"  memory: {private} MiB with shared pages counted once, {sizes[-1]} MiB without")


def main() -> None:
    torch.set_num_threads(1)
    with cluster():
        for name in sys.argv[1:] or MODELS:
            print(f"{name}, p95 within {TARGETS_MS[name]} ms")
            with served(name, SCALE) as service:
                rate = compare(name, service)
                overhead(name, service)
                faults(service, rate)


if __name__ == "__main__":
    main()

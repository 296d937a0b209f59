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

import fastapi_baseline
import numpy as np
import psutil
import torch
from harness import cli, cluster
from services import SIZES, TARGETS_MS, served

from mlsched.serving import models
from mlsched.serving.lanes import Setting
from mlsched.serving.latency import doublings
from mlsched.serving.tuning import traffic
from mlsched.serving.tuning.generator import Generator
from mlsched.serving.tuning.live import LiveService
from mlsched.serving.tuning.search import Search
from mlsched.serving.tuning.simulation import Machine

MODELS = ("wnd", "dlrm-rmc1", "dlrm-rmc3")
SCALE, SWEEP_RUNS, FRESH_SECONDS, FAULT_SECONDS = 0.1, 24, 20, 30


def sweep(
    name: str, service: LiveService, also: Setting
) -> tuple[dict[int, float], dict[str, float]]:
    """Every batch size and every FastAPI layout take turns. Their throughputs."""
    status = service.status
    with ExitStack() as stack:
        rivals: dict[Setting, tuple[str, Generator]] = {}
        for index, layout in enumerate(fastapi_baseline.layouts(status.cores)):
            endpoint = stack.enter_context(fastapi_baseline.started(name, SCALE, layout))
            generator = Generator(endpoint, status.signature, service.example)
            rivals[Setting(0, index)] = str(layout), generator

        def run(queries: traffic.Traffic, setting: Setting) -> traffic.Result:
            if setting in rivals:
                return rivals[setting][1].run(queries)
            return service.generator.run(queries, setting)

        seconds = max(1.0, 15 * status.slo_seconds)
        search = Search(service.rig(SIZES, 1)._replace(run=run, seconds=lambda rate: seconds))
        settings = sorted({also, *map(Setting, doublings(status.max_size))})
        search.race([also])
        search.race([*settings, *rivals], SWEEP_RUNS)
    own = {setting.batch: search.measured[setting].rate for setting in settings}
    return own, {label: search.measured[key].rate for key, (label, _) in rivals.items()}


def compare(name: str, service: LiveService) -> float:
    """Returns the highest throughput within the target."""
    began = time.monotonic()
    tuned = json.loads(cli("tune", name, "--json"))
    batch, rate, static = tuned["batch_size"], tuned["rate"], tuned["static_batch_size"]
    print(f"  tuned in {time.monotonic() - began:.0f} s: batch size {batch} at {rate:.0f}/s")
    flags = f"--rate={rate}", f"--duration={FRESH_SECONDS}", "--seed=7", "--json"
    fresh = json.loads(cli("load", name, *flags))
    print("  fresh run: p95 {p95_ms:.1f} ms, {shed} of {sent} shed, holds: {holds}".format(**fresh))
    costs = service.measure_costs()
    own, rivals = sweep(name, service, Setting(batch))
    print("  sweep:", ", ".join(f"{size}: {found:.0f}" for size, found in own.items()))
    share = own[batch] / max(own.values())
    print(f"  tuned {own[batch]:.0f}/s, {share:.0%} of the best; static {own[static]:.0f}/s")
    for label, found in rivals.items():
        print(f"  FastAPI, {label}: {found:.0f}/s")
    machine = Machine(costs, service.status.slo_seconds, service.status.cores)
    search = Search(machine.rig(SIZES, service.status.max_size))
    search.race([Setting(size) for size in own if own[size] > own[batch] / 2], SWEEP_RUNS)
    for setting, worth in search.measured.items():
        error = worth.rate / own[setting.batch] - 1
        print(f"  simulated, batch size {setting.batch}: {worth.rate:.0f}/s, {error:+.0%} on live")
    return own[batch]


def overhead(name: str, service: LiveService) -> None:
    """The whole round trip, with the client's part, less a direct call. They take turns."""
    module, example = models.build(name, SCALE)
    for size in (1, 164):
        inputs, direct, served = [tensor[:size] for tensor in example], [], []
        for _ in range(10):
            queries = traffic.one_by_one(50, np.array([size]), 0)
            served += service.generator.run(queries, Setting(size)).latencies
            for _ in queries.sizes:
                began = time.perf_counter()
                with torch.inference_mode():
                    module(*inputs)
                direct.append(time.perf_counter() - began)
        took, alone = (1000 * statistics.median(times) for times in (served, direct))
        print(f"  size {size}: p50 {took:.2f} ms, {took - alone:+.2f} on a direct call")


def under_load(
    service: LiveService, rate: float, each_second: Callable[[], None]
) -> traffic.Result:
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

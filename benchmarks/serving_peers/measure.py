"""The highest rate within a p95 target, for mlsched and five other servers on the same cores.

    make bench-serving [MODELS="minilm dlrm-rmc1"]

The servers take turns on the same Poisson arrivals, and those that wait are paused.
"""

import http.client
import json
import multiprocessing
import os
import sys
import time
from contextlib import ExitStack, suppress
from itertools import count, cycle
from pathlib import Path
from typing import TypeVar
from unittest.mock import patch

import numpy as np
import servers
import work
import workloads
from harness import cli, cluster
from servers import CORES, Equipment, Server
from workloads import QUERIES, WORKLOADS, Workload

from mlsched.serving import protocol
from mlsched.serving.tuning import traffic
from mlsched.serving.tuning.live import LiveService
from mlsched.serving.tuning.search import Staircase

K = TypeVar("K")
#: Each peer runs with the better of these for its largest batch.
BATCHES = (1, 8)
RUNS, RUN_SECONDS, TOLERANCE = 8, 3.0, 0.2
_NUMBERS = np.arange(QUERIES)


def race(rivals: dict[K, Server], slo_seconds: float, runs: int, seconds: float) -> dict[K, float]:
    stairs = {}
    for key, server in rivals.items():
        with server.awake():
            flat_out = server.run(traffic.Traffic(None, list(range(40)), 3 * CORES))
        stairs[key] = Staircase(0.85 * flat_out.sent / flat_out.seconds, 0.15)
    for seed in count():
        if not (going := {key: stair for key, stair in stairs.items() if not stair.is_done(runs)}):
            break
        for key, stair in going.items():
            with rivals[key].awake():
                result = rivals[key].run(traffic.poisson(stair.rate, seconds, _NUMBERS, seed))
            if result.failed:
                print(f"    {key}: {result.failed} failed, which count as misses: {result.error}")
            stair.hear(result.missed(slo_seconds))
    return {key: stair.estimate for key, stair in stairs.items()}


def started(
    name: str, workload: Workload, given: Equipment, batch: int, stack: ExitStack
) -> Server:
    for _ in range(3):
        with suppress(TimeoutError):  # Ray with HAProxy sometimes never finishes starting
            return stack.enter_context(servers.peer(name, workload, given, batch))
    return stack.enter_context(servers.peer(name, workload, given, batch))


def tuned_peer(
    name: str, workload: Workload, given: Equipment, stack: ExitStack
) -> tuple[str, Server]:
    """One at a time, as some take fixed ports. A recommender's queries are batches already."""
    rates: dict[int, float] = {}
    for batch in BATCHES if workload.hub else ():
        with ExitStack() as own:
            server = started(name, workload, given, batch, own)
            rates |= race({batch: server}, workload.slo_seconds, 3, RUN_SECONDS / 2)
            if batch == BATCHES[-1] == max(rates, key=rates.__getitem__):
                stack.enter_context(own.pop_all())
                return f"{name} (batch {batch})", server
    best = max(rates, key=rates.__getitem__, default=1)
    return f"{name} (batch {best})", started(name, workload, given, best, stack)


def _bare(workload: Workload, graph: str) -> float:
    run = work.make(workload.name, workload.folder, graph)
    bodies, rates = sorted(workloads.bodies(workload), key=len), []
    for batch in BATCHES:
        batches = [bodies[at : at + batch] for at in range(0, QUERIES, batch)]
        order = cycle(np.random.default_rng(0).permutation(len(batches)))
        began, done = time.monotonic(), 0
        while (seconds := time.monotonic() - began) < 4:
            done += len(run(batches[next(order)]))
        rates.append(done / seconds)
    return max(rates)


def bare_rate(workload: Workload, given: Equipment) -> float:
    """With no server and no generator, on every core, in batches of like lengths."""
    with patch.dict(os.environ, THP_MEM_ALLOC_ENABLE=str(int(given.huge_pages))):
        pool = multiprocessing.get_context("spawn").Pool(CORES)
    with pool:
        return sum(pool.starmap(_bare, [(workload, given.graph)] * CORES))


def difference(server: Server, workload: Workload) -> str:
    """How far the service's answers are from eager torch's."""
    eager, largest, others = work.make(workload.name, workload.folder, ""), 0.0, 0
    labels = workload.hub and json.loads(Path(workload.folder, "config.json").read_text())
    for request, body in list(zip(server.requests, workloads.bodies(workload), strict=True))[:100]:
        with server.endpoint.connect(60) as link:
            link.sendall(b"".join(request))
            (response := http.client.HTTPResponse(link)).begin()
            found = response.read()[int(response.headers[protocol.LENGTH_HEADER.decode()]) :]
        expected = np.frombuffer(eager([body])[0], "f4")
        if labels and "id2label" in labels:
            others += found[4:-4].decode() != labels["id2label"][str(int(expected[0]))]
            found, expected = found[-4:], expected[1:]
        largest = max(largest, float(np.abs(np.frombuffer(found, "f4") - expected).max()))
    return f"outputs within {largest:.1g} of eager torch's, {others} of 100 with another label"


def _report(rates: dict[str, float], own: Server, workload: Workload) -> None:
    for name, rate in rates.items():
        print(f"    {name}: {rate:.0f}/s")
    best = max(rate for name, rate in rates.items() if name != "mlsched")
    backend = LiveService(own.endpoint).status.backend
    print(f"    mlsched on {backend}: {rates['mlsched'] / best:.2f} times the best peer")
    print(f"    {difference(own, workload)}")


def compare(workload: Workload, given: Equipment) -> None:
    """mlsched has its default settings."""
    backend = "ONNX Runtime" if given.graph else "eager torch"
    print(f"  peers on {backend}{', with huge pages' * given.huge_pages}")
    with ExitStack() as stack:
        own = stack.enter_context(servers.mlsched(workload))
        peers = dict(tuned_peer(name, workload, given, stack) for name in servers.PEERS)
        rates = race({"mlsched": own} | peers, workload.slo_seconds, RUNS, RUN_SECONDS)
        print(f"    bare: {bare_rate(workload, given):.0f}/s")
        _report(rates, own, workload)


def with_int8(workload: Workload) -> None:
    print(f"  tune --tolerance {TOLERANCE}")
    with servers.mlsched(workload) as own:
        before = race({"": own}, workload.slo_seconds, RUNS // 2, RUN_SECONDS)[""]
        flags = f"--tolerance={TOLERANCE}", "--duration=3", "--json"
        tuned = json.loads(cli("tune", own.endpoint.name, *flags))
        after = race({"": own}, workload.slo_seconds, RUNS, RUN_SECONDS)[""]
        print(f"    {before:.0f}/s, then {after:.0f}/s on {tuned['backend']}")
        print(f"    batch size {tuned['batch_size']}; {difference(own, workload)}")


def main() -> None:
    with cluster() as folder:
        for workload in WORKLOADS:
            if workload.name in sys.argv[1:] or not sys.argv[1:]:
                print(f"{workload.name}, p95 within {1000 * workload.slo_seconds:g} ms")
                compare(workload, Equipment())
                graph = workloads.export(workload, folder) if workload.hub else ""
                compare(workload, Equipment(graph, huge_pages=True))
                if workload.name in ("minilm", "distilbert"):
                    with_int8(workload)


if __name__ == "__main__":
    main()

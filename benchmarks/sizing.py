"""Policies that size jobs, on Pollux's workloads, found through MLSCHED_REFERENCE_DATA."""

import csv
import os
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from comparison import print_table

from mlsched.sim.engine import simulate
from mlsched.sim.machines import choose_machines
from mlsched.sim.readers import read_trace
from mlsched.sim.results import percentile
from mlsched.sim.setup import prepare
from mlsched.sim.trace import Trace

RUNS = [
    *((policy, False) for policy in ("tiresias", "optimus", "drf", "tetris", "auto")),
    ("auto", True),
]


def jcts(trace: Trace, policy: str, adapt_batch: bool) -> list[float]:
    setup = prepare(
        trace,
        choose_machines(trace, "16x4"),
        policy,
        settings={"thresholds": (57_600.0,)},
        round_seconds=60,
        restart_seconds=30,
        adapt_batch=adapt_batch,
    )
    return [job.jct for job in simulate(setup).jobs]


def redrawn(traces: Sequence[Trace], seed: int) -> Trace:
    """160 of their jobs, at random times in eight hours."""
    draws = random.Random(seed)
    jobs = draws.choices([job for trace in traces for job in trace.jobs], k=160)
    return Trace("redrawn", [job._replace(submitted_at=draws.uniform(0, 8 * 3600)) for job in jobs])


def cells(results: Sequence[list[float]]) -> list[str]:
    each = (f"{fmean(times):,.0f}; {percentile(times, 0.99):,.0f}" for times in results)
    return [*each, f"{fmean(map(fmean, results)):,.0f}"]


def main() -> None:
    if not (data := os.environ.get("MLSCHED_REFERENCE_DATA")):
        sys.exit("skipped: MLSCHED_REFERENCE_DATA does not name the folder of reference data")
    traces = [read_trace(Path(data, f"pollux/workloads/workload-{n}.csv")) for n in "1234"]
    others = [redrawn(traces, seed) for seed in range(4)]
    published = list(
        csv.DictReader(Path(data, "pollux/reference-jct.csv").read_text().splitlines())
    )
    rows = []
    for name in ("tiresias", "optimus", "pollux"):
        results = [[float(r[name]) for r in published if r["workload"] == n] for n in "1234"]
        rows.append([f"{name.title()}, as published", *cells(results), ""])
    for policy, adapts in RUNS:
        elsewhere = fmean(fmean(jcts(trace, policy, adapts)) for trace in others)
        label = f"`{policy}{' --adapt-batch' * adapts}`"
        rows.append([label, *cells([jcts(t, policy, adapts) for t in traces]), f"{elsewhere:,.0f}"])
    print_table(["Policy", *"1234", "Mean", "Redrawn"], rows)


if __name__ == "__main__":
    main()

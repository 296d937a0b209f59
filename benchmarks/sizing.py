"""Policies that size jobs, on the workloads of Pollux and Sia in MLSCHED_REFERENCE_DATA."""

import argparse
import csv
import os
import random
import shutil
import sys
import tempfile
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from comparison import print_table

from mlsched.sim.engine import simulate
from mlsched.sim.machines import choose_machines
from mlsched.sim.readers import read_trace
from mlsched.sim.results import percentile
from mlsched.sim.setup import prepare
from mlsched.sim.trace import Trace

DATA = Path(os.environ.get("MLSCHED_REFERENCE_DATA", ""))
POLLUX_RUNS = (
    *("tiresias", "optimus", "drf", "tetris", "auto --cold", "auto"),
    *("auto --adapt-batch --cold", "auto --adapt-batch"),
)
#: No constant was chosen on the second group, and Sia's own simulator has not run it.
SIA_WORKLOADS, SIA_OTHERS = (
    ("philly/workload-1", "saturn/workload-1"),
    ("philly/workload-4", "saturn/workload-5"),
)
UNNAMED = "auto --cold, with unknown cards"


@cache
def pollux_trace(number: int) -> Trace:
    """Workloads 1 to 4. The later ones are 160 of their jobs, at random times in eight hours."""
    if number <= 4:
        return read_trace(DATA / f"pollux/workloads/workload-{number}.csv")
    draws = random.Random(number - 5)
    jobs = draws.choices([job for n in (1, 2, 3, 4) for job in pollux_trace(n).jobs], k=160)
    return Trace("redrawn", [job._replace(submitted_at=draws.uniform(0, 8 * 3600)) for job in jobs])


def run_pollux(options: str, number: int) -> dict[str, Any]:
    setup = prepare(
        trace := pollux_trace(number),
        choose_machines(trace, "16x4"),
        options.split()[0],
        settings={"thresholds": (57_600.0,)},
        round_seconds=60,
        restart_seconds=30,
        adapt_batch="--adapt-batch" in options,
        is_cold="--cold" in options,
    )
    return simulate(setup).summary()


def run_sia(options: str, workload: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        text = (DATA / "sia/cluster.csv").read_text()
        for number, name in enumerate(("T4", "RTX 2080 Ti", "A100") if options == UNNAMED else ()):
            text = text.replace(name, f"card{number}")
        (cluster := Path(folder, "cluster.csv")).write_text(text)
        shutil.copy(DATA / "sia/applications.csv", folder)
        trace = read_trace(DATA / f"sia/{workload}.csv", None, str(cluster))
    setup = prepare(trace, choose_machines(trace, None), "auto", is_cold="--cold" in options)
    return simulate(setup).summary()


def rows_of(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((DATA / name).read_text().splitlines()))


def pollux(pool: Executor) -> None:
    rows, published = [], rows_of("pollux/reference-jct.csv")
    for name in ("tiresias", "optimus", "pollux"):
        times = [[float(r[name]) for r in published if r["workload"] == n] for n in "1234"]
        figures = (fmean(map(fmean, times)), fmean(percentile(each, 0.99) for each in times))
        rows.append(
            [f"{name.title()}, as published", *(f"{each:,.0f}" for each in figures), "", "", ""]
        )
    for options in POLLUX_RUNS:
        runs = list(pool.map(partial(run_pollux, options), range(1, 9)))
        means = [fmean(r[key] for r in runs[:4]) for key in ("avg_jct", "p99_jct", "makespan")]
        restarts = fmean(r["preemptions"] / r["jobs"] for r in runs[:4])
        redrawn = fmean(r["avg_jct"] for r in runs[4:])
        rows.append(
            [
                f"`{options}`",
                *(f"{each:,.0f}" for each in means),
                f"{restarts:.1f}",
                f"{redrawn:,.0f}",
            ]
        )
    print_table(["Policy", "Mean JCT", "p99", "Makespan", "Restarts a job", "Redrawn"], rows)


def sias_own(workload: str) -> dict[str, Any]:
    arrivals = {row["name"]: float(row["time"]) for row in rows_of(f"sia/{workload}.csv")}
    jobs = [
        r
        for r in rows_of("sia/reference-jct.csv")
        if (r["workload"], r["policy"]) == (workload, "sia")
    ]
    times = [float(job["jct"]) for job in jobs]
    return {
        "avg_jct": fmean(times),
        "p99_jct": percentile(times, 0.99),
        "makespan": max(arrivals[j["name"]] + float(j["jct"]) for j in jobs)
        - min(arrivals.values()),
        "preemptions": sum(int(job["restarts"]) for job in jobs),
        "jobs": len(jobs),
    }


def sia(pool: Executor) -> None:
    rows = []
    for workload in (*SIA_WORKLOADS, *SIA_OTHERS):
        theirs = {"Sia": sias_own(workload)} if workload in SIA_WORKLOADS else {}
        ours = ["auto --cold", "auto", *[UNNAMED] * len(theirs)]
        runs = theirs | dict(
            zip(ours, pool.map(partial(run_sia, workload=workload), ours), strict=True)
        )
        for name, run in runs.items():
            figures = (f"{run[key]:,.0f}" for key in ("avg_jct", "p99_jct", "makespan"))
            ratio = f"{run['avg_jct'] / runs['Sia']['avg_jct']:.2f}" if theirs else ""
            rows.append(
                [workload, name, ratio, *figures, f"{run['preemptions'] / run['jobs']:.1f}"]
            )
    print_table(
        ["Workload", "Policy", "Against Sia", "Mean JCT", "p99", "Makespan", "Restarts a job"], rows
    )


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), {"sia": sia, "pollux": pollux}
    parser.add_argument("parts", nargs="*", default=list(parts), help=" or ".join(parts))
    chosen = parser.parse_args().parts
    if not os.environ.get("MLSCHED_REFERENCE_DATA"):
        sys.exit("skipped: MLSCHED_REFERENCE_DATA does not name the folder of reference data")
    with ProcessPoolExecutor() as pool:
        for name in chosen:
            parts[name](pool)


if __name__ == "__main__":
    main()

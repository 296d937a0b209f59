"""Philly's virtual clusters, each as one user's jobs that declare only their GPUs. Prints Markdown.

The trace is found through MLSCHED_REFERENCE_DATA.
"""

import argparse
import math
import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace as with_fields
from functools import cache
from pathlib import Path
from statistics import geometric_mean

from comparison import print_table
from msgspec.structs import replace

from mlsched.learn.auto_search import AutoSearch
from mlsched.scheduling.policies import tuning
from mlsched.sim.engine import simulate
from mlsched.sim.machines import choose_machines
from mlsched.sim.readers import read_trace
from mlsched.sim.setup import prepare
from mlsched.sim.trace import Trace

GPUS, FEWEST_JOBS = 8, 300
#: Each cluster gets the fewest nodes on which its jobs would use at most this share of the GPUs.
LOAD = 0.75
#: The fields of every job's spec in each table.
KINDS = {
    "default": {"preemptible": False},
    "preemptible": {"preemptible": True},
    "suspended": {"preemptible": True, "resumes": False},
}


@cache
def clusters() -> dict[str, Trace]:
    path = Path(os.environ["MLSCHED_REFERENCE_DATA"], "pollux/traces/philly.csv")
    found: defaultdict[str, Trace] = defaultdict(lambda: Trace("Philly", []))
    for job in sorted(read_trace(path, None).jobs, key=lambda job: job.submitted_at):
        found[job.user].jobs.append(job)
    return {name: found[name] for name in sorted(found) if len(found[name].jobs) >= FEWEST_JOBS}


def nodes_for(name: str) -> int:
    jobs = clusters()[name].jobs
    lengths = (sum(job.work.step_time(job.spec.shape, ()).epoch_seconds) for job in jobs)
    work = sum(job.spec.total_gpus * each for job, each in zip(jobs, lengths, strict=True))
    return math.ceil(work / (jobs[-1].submitted_at - jobs[0].submitted_at) / GPUS / LOAD)


def trace_of(name: str, kind: str) -> Trace:
    trace = clusters()[name]
    return with_fields(
        trace, jobs=[job._replace(spec=replace(job.spec, **KINDS[kind])) for job in trace.jobs]
    )


def run(name: str, kind: str, policy: str) -> tuple[float, float]:
    """The mean JCT and the longest wait, in hours."""
    trace = trace_of(name, kind)
    machines = choose_machines(trace, f"{nodes_for(name)}x{GPUS}")
    summary = simulate(prepare(trace, machines, policy)).summary()
    return summary["avg_jct"] / 3600, summary["max_wait"] / 3600


def compare(pool: ProcessPoolExecutor, names: list[str], kind: str) -> None:
    pending = {(n, p): pool.submit(run, n, kind, p) for n in names for p in ("tiresias", "auto")}
    rows: list[list[object]] = []
    ratios = []
    for name in names:
        theirs, ours = (pending[name, policy].result() for policy in ("tiresias", "auto"))
        ratios.append([one / other for one, other in zip(ours, theirs, strict=True)])
        figures = (f"{theirs[0]:.1f}", f"{ours[0]:.1f}", *(f"{each:.2f}" for each in ratios[-1]))
        rows.append([f"{name}, {nodes_for(name)}", len(clusters()[name].jobs), *figures])
    means = (f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print(f"{kind.title()} jobs\n")
    header = ["Cluster, nodes", "Jobs", "`tiresias`, h", "`auto`, h", "Ratio", "Of longest waits"]
    print_table(header, [*rows, ["Geometric mean", "", "", "", *means]])


def tune(name: str) -> tuple[str, bool, float, float]:
    """Train on the first three quarters of the jobs, and use what is found on the last."""
    trace = trace_of(name, "default")
    split = 3 * len(trace.jobs) // 4
    machines = choose_machines(trace, f"{nodes_for(name)}x{GPUS}")
    search = AutoSearch(with_fields(trace, jobs=trace.jobs[:split]), machines)
    found = tuning.parse((candidate := search.run()).weights, name)
    before, after = (search.score(trace.jobs[split:], each).avg_jct for each in ({}, found))
    held_out = candidate.score.avg_jct / candidate.incumbent_score.avg_jct
    return tuning.describe(found), candidate.wins, held_out, after / before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = [*KINDS, "tuning"]
    parser.add_argument("tables", nargs="*", default=tables, help=f"of {', '.join(tables)}")
    parser.add_argument("--most-jobs", type=int, default=10**6, help="leave out larger clusters")
    options = parser.parse_args()
    if not os.environ.get("MLSCHED_REFERENCE_DATA"):
        print("Philly is skipped: MLSCHED_REFERENCE_DATA is not set\n")
        return
    names = [name for name, trace in clusters().items() if len(trace.jobs) <= options.most_jobs]
    small = [name for name in names if len(clusters()[name].jobs) <= 5000]
    with ProcessPoolExecutor() as pool:
        for table in options.tables:
            if table != "tuning":
                compare(pool, small if table == "suspended" else names, table)
                continue
            rows = [
                [name, found or "none", "yes" if won else "no", f"{held_out:.2f}", f"{later:.2f}"]
                for name, (found, won, held_out, later) in zip(
                    small, pool.map(tune, small), strict=True
                )
            ]
            print_table(["Cluster", "Found", "Adopted", "JCT, held out", "JCT, afterwards"], rows)


if __name__ == "__main__":
    main()

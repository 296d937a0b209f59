"""The README's sweep, with and without halving: what each finds, and what it costs.

Both train for real. Then the full sweep's curves are replayed through the rule in other orders.
"""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from harness import cli, cluster

from mlsched import Client
from mlsched.model.arrays import ArrayRecord
from mlsched.model.events import Sample
from mlsched.model.job import Attempt, Job, State
from mlsched.model.spec import JobSpec
from mlsched.scheduling.predict import halving, progress

ROOT = Path(__file__).parents[1]
ORDERS = 1000


def sweep(command: str) -> tuple[list[dict[str, Any]], list[list[dict[str, Any]]]]:
    """Its leaderboard, and its jobs' reports."""
    with cluster(), Client() as client:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        variables = {**os.environ, "PATH": path}
        array = subprocess.check_output(command, shell=True, cwd=ROOT, env=variables, text=True)
        jobs = client.job(array.strip()).wait().jobs()
        return json.loads(cli("leaderboard", array.strip(), "--json")), [j.metrics() for j in jobs]


def replay(curves: list[list[float]], mode: Any) -> tuple[float, float]:
    """One job after another. How far its best is from the true best, and its share of the steps."""
    spec = JobSpec(("replay",), "", "", "", steps=len(curves[0]), mode=mode, stop="halving")
    array, bests, steps = ArrayRecord("", ()), [], 0
    for curve in curves:
        job = Job("", "", 0, spec, 0, State.RUNNING, attempts=[Attempt(0, [])])
        for step, value in enumerate(curve, start=1):
            progress.absorb(job, job.attempts[0], [sample := Sample(step, step, None, value)])
            steps += 1
            if not halving.survives(job, sample, array):
                break
        bests.append(job.progress.validation.best or 0)
    better = min if mode == "min" else max
    return abs(better(bests) / better(map(better, curves)) - 1), steps / sum(map(len, curves))


def cost_without_drift(
    halved: list[dict[str, Any]], full: list[dict[str, Any]], reports: list[list[dict[str, Any]]]
) -> float:
    """The full sweep's own jobs, each cut at the step where halving stopped its twin."""
    stops = {row["id"]: row["step"] for row in halved}
    saved = 0.0
    for row in full:
        points = reports[int(row["id"].rpartition(".")[2])]
        stop = next(point for point in points if point["step"] >= stops[row["id"]])
        saved += (points[-1]["time"] - stop["time"]) / 3600
    return 1 - saved / sum(float(row["core_hours"]) for row in full)


def main() -> None:
    found = re.search(r"mlsched submit --sweep (.*\\\n)*.*", (ROOT / "README.md").read_text())
    assert found
    (halved, _), (full, reports) = sweep(found[0]), sweep(found[0].replace("--stop halving", ""))
    costs = [sum(row["core_hours"] for row in board) for board in (halved, full)]
    for name, board, cost in zip(("halving", "full"), (halved, full), costs, strict=True):
        print(
            f"{name}: {board[0]['best']:.4f} with {board[0]['parameters']}; {cost:.4f} core-hours"
        )
    near = sum(row["best"] >= 0.99 * full[0]["best"] for row in full)
    print(
        f"{1 - halved[0]['best'] / full[0]['best']:.2%} under the best, for "
        f"{costs[0] / costs[1]:.0%} of the cost; {near} of {len(full)} points are within 1%"
    )
    print(f"without the machine's drift: {cost_without_drift(halved, full, reports):.0%}")
    for metric, mode in ("val_acc", "max"), ("val_loss", "min"):
        curves = [[point[metric] or 1e9 for point in each] for each in reports]
        orders = (random.Random(seed).sample(curves, len(curves)) for seed in range(ORDERS))
        gaps, shares = zip(*(replay(order, mode) for order in orders), strict=True)
        print(
            f"replayed on {metric}: within 1% in {fmean(gap <= 0.01 for gap in gaps):.0%} of the "
            f"orders, worst {max(gaps):.1%} off; {fmean(shares):.0%} of the steps"
        )


if __name__ == "__main__":
    main()

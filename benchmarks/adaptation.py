"""A real model, trained live at a fixed size and at the scheduler's choice, and then simulated.

Another job holds one of the two cores at first, so an elastic job has to be resized to get it.
"""

import argparse
import json
import math
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from comparison import print_table
from harness import cli, cluster
from msgspec.structs import replace

from mlsched import Client, Job
from mlsched.model.family import Speed
from mlsched.model.spec import Shape
from mlsched.scheduling.predict.speed import SpeedModel
from mlsched.sim.engine import simulate
from mlsched.sim.setup import prepare
from mlsched.sim.trace import Machine, StepTime, Trace, TraceJob, Work, gang, lasting

BATCH, MOST_BATCH, SAMPLES, BLOCKED_SECONDS, STAGES = 16, 1024, 9 * 1297, 15, 50
WAYS: dict[str, dict[str, Any]] = {
    "One worker, batch 16": {},
    "`--workers 1:2`": {"workers": "1:2"},
    f"`--workers 1:2 --batch {BATCH}:{MOST_BATCH}`": {
        "workers": "1:2",
        "batch": (BATCH, MOST_BATCH),
    },
}


def train(
    seed: int, epochs: int, options: dict[str, Any]
) -> tuple[list[Any], list[Any], list[Any]]:
    """Its time, accuracy and attempts; its reports; and the workers of each attempt."""
    command = [sys.executable, Path(__file__).with_name("adaptation_job.py"), seed, BATCH, epochs]
    with cluster("--cpus=2", "--gpus=0"), Client() as client:
        client.submit(["sleep", str(BLOCKED_SECONDS)])
        job: Job = client.submit(list(map(str, command)), steps=steps_of(epochs), **options).wait()
        assert job.state == "succeeded", job.logs()
        accuracy = float(job.logs().rpartition("correct ")[2].split()[0])
        history = json.loads(cli("show", job.id, "--json"))["history"]
        return [(job.finished_at or 0) - job.submitted_at, accuracy], job.metrics(), history


def steps_of(epochs: int) -> int:
    return epochs * math.ceil(SAMPLES / BATCH)


def replay(reports: list[Any], history: list[Any], epochs: int) -> tuple[float, int]:
    """Simulate it from its iteration times and noise scales. The policy chooses afresh."""
    reports = [each for each in reports if "iteration_seconds" in each and "noise_scale" in each]
    seen, starts = defaultdict(list), [attempt["started_at"] for attempt in history]
    for each in reports:
        each["attempt"] = bisect_left(starts, each["time"])
        seen[history[each["attempt"] - 1]["workers"], int(each["batch_size"])].append(each)
    speeds = tuple(
        Speed(workers, 0, 1, batch, median(each["iteration_seconds"] for each in own))
        for (workers, batch), own in seen.items()
    )
    model, stage = (
        SpeedModel(speeds, (1 / BATCH, 1, 0.1, 0, 0, 0, 0, 0, 0)),
        steps_of(epochs) / STAGES,
    )
    places = [
        bisect_left(reports, (n + 0.5) * stage, key=lambda r: r["step"]) for n in range(STAGES)
    ]
    noises = [reports[min(place, len(reports) - 1)]["noise_scale"] for place in places]

    def step_time(shape: Shape, nodes: Sequence[str]) -> StepTime:
        seconds, batch = model.iteration_seconds(shape, 1), shape.batch or BATCH
        gains = (batch / BATCH * (noise + BATCH) / (noise + batch) for noise in noises)
        return StepTime([stage * seconds / gain for gain in gains], (), batch, seconds, noises)

    firsts = {each["attempt"]: each["time"] for each in reversed(reports)}
    startup = fmean(at - history[attempt - 1]["started_at"] for attempt, at in firsts.items())
    spec = gang("job", "job", 0, steps=steps_of(epochs), worker_range=(1, 2), batch=BATCH)
    spec = replace(spec, batch_range=(BATCH, MOST_BATCH), preemptible=False)
    jobs = [
        TraceJob(
            "other",
            "me",
            0,
            gang("other", "other", 0, preemptible=False),
            Work(lasting(BLOCKED_SECONDS)),
        ),
        TraceJob("job", "me", 0.01, spec, Work(step_time, stage, startup_seconds=startup)),
    ]
    defaults = {"min_run_seconds": 10.0, "min_run_startups": 5.0}
    setup = prepare(Trace("live", jobs), [Machine("n", 0, 2, 9000)], "auto", settings=defaults)
    ended = next(job for job in simulate(setup).jobs if job.name == "job")
    return ended.jct, ended.preemptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=40)
    arguments, rows = parser.parse_args(), []
    for way, options in WAYS.items():
        for seed in range(arguments.seeds):
            (seconds, accuracy), reports, history = train(seed, arguments.epochs, options)
            workers = ", ".join(str(attempt["workers"]) for attempt in history)
            batches = [int(each.get("batch_size", BATCH)) for each in reports]
            simulated = ""
            if "batch" in options:
                jct, restarts = replay(reports, history, arguments.epochs)
                simulated = f"{jct:.0f} s ({jct / seconds - 1:+.0%}), {restarts} restarts"
            sizes = [workers, f"{min(batches)} to {max(batches)}"]
            rows.append([way, str(seed), f"{seconds:.0f}", f"{accuracy:.1%}", *sizes, simulated])
            print(*rows[-1], sep="; ", file=sys.stderr)
    print_table(["Run", "Seed", "Seconds", "Accuracy", "Workers", "Batch", "Simulated"], rows)


if __name__ == "__main__":
    main()

"""Live against simulated: run real training jobs, export the history, and replay it."""

import argparse
import json
import random
import sys
import time
from pathlib import Path
from statistics import fmean

from harness import cli, cluster

from mlsched import Client

EXAMPLES = Path(__file__).parents[1] / "examples"
EPOCHS = {"alexnet": 60, "lstm": 80, "resnet": 40, "svm": 100}


def run(policy: str, count: int, seed: int) -> None:
    draws = random.Random(seed)
    with cluster("--cpus=2", "--gpus=0") as folder, Client() as client:
        cli("policy", "use", policy)
        jobs = []
        for _ in range(count):
            name = draws.choice(sorted(EPOCHS))
            epochs = round(EPOCHS[name] * draws.choice((0.2, 0.5, 1, 3)))
            command = [sys.executable, f"{EXAMPLES}/{name}.py", f"--epochs={epochs}"]
            urgency, preemptible = draws.randint(1, 10), draws.random() < 0.5
            jobs.append(
                client.submit(command, steps=epochs, urgency=urgency, preemptible=preemptible)
            )
            time.sleep(draws.expovariate(1 / 2))
        ends = [job.wait() for job in jobs]
        assert all(job.state == "succeeded" for job in ends)
        live = fmean((job.finished_at or 0) - job.submitted_at for job in ends)
        cli("history", "export", str(folder / "past.csv"))
        (replay,) = json.loads(
            cli("simulate", str(folder / "past.csv"), "--policy", policy, "--json")
        )
    print(
        f"{policy}: live {live:.1f} s, {sum(job.attempts - 1 for job in ends)} preemptions; "
        f"simulated {replay['avg_jct']:.1f} s, {replay['preemptions']}; "
        f"{replay['avg_jct'] / live - 1:+.1%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", default=["fifo", "auto"])
    parser.add_argument("--jobs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for each in options.policies:
        run(each, options.jobs, options.seed)

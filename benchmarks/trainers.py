"""What a trainer's hook costs a job with no flags, and whether it changes the weights.

Needs the environment that `make test-trainers` builds.
"""

import json
import random
import sys
from pathlib import Path
from statistics import median
from typing import Any

from harness import cluster

from mlsched import Client

HERE = Path(__file__).parent
PYTHON = HERE.parent / ".venv-trainers/bin/python"
#: A layer's width, the steps of one run, and the pairs of runs. The first model is trivial.
SIZES = ((8, 3000, 5), (1024, 100, 11))


def interval(values: list[float]) -> tuple[float, float]:
    """Of their median, at 95%, by the bootstrap."""
    draw = random.Random(0)
    medians = sorted(median(draw.choices(values, k=len(values))) for _ in range(1000))
    return medians[25], medians[-25]


def summary(runs: list[list[dict[str, Any]]], steps: int) -> str:
    """Shares are taken within a run, so that the speed of the host at that moment cancels."""

    def spent(run: dict[str, Any]) -> float:
        return float((run["callbacks"] + run["supervisor"]) / (run["seconds"] - run["callbacks"]))

    step = median(bare["seconds"] for _, bare in runs) / steps
    added = [spent(hooked) - spent(bare) for hooked, bare in runs]
    whole = [hooked["seconds"] / bare["seconds"] - 1 for hooked, bare in runs]
    shares = ("{:.2%} ({:.2%} to {:.2%})".format(median(s), *interval(s)) for s in (added, whole))
    is_same = len({run["weights"] for pair in runs for run in pair}) == 1
    return ", ".join([f"{step * 1e3:.1f}", *shares, "same" if is_same else "DIFFER"])


def main() -> None:
    print("trainer, ms a step, added in callbacks and supervisor, added to the whole run, weights")
    with cluster("--cpus=1") as folder, Client() as client:
        for trainer in sys.argv[1:] or ("lightning", "transformers", "keras"):
            for width, steps, pairs in SIZES:
                command = [PYTHON, HERE / "trainers_job.py", trainer, width, steps, pairs]
                job = client.submit(list(map(str, command)), cwd=folder).wait()
                assert job.state == "succeeded", job.logs()
                runs = json.loads((folder / "runs.json").read_text())
                print(f"{trainer}, {summary(runs, steps)}", flush=True)


if __name__ == "__main__":
    main()

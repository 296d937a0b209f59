"""What a trainer's hook costs a job with no flags, and whether it changes the weights.

Needs the environment that `make test-trainers` builds.
"""

import json
import random
from pathlib import Path
from statistics import median

from harness import cluster

from mlsched import Client

HERE = Path(__file__).parent
PYTHON = HERE.parent / ".venv-trainers/bin/python"
#: A layer's width, the steps of one run, and the pairs of runs. The first model is trivial.
SIZES = ((8, 300, 30), (1024, 40, 40))


def interval(values: list[float]) -> tuple[float, float]:
    """Of their median, at 95%, by the bootstrap."""
    draw = random.Random(0)
    medians = sorted(median(draw.choices(values, k=len(values))) for _ in range(1000))
    return medians[25], medians[-25]


def main() -> None:
    print("trainer, ms a step, added us a step, added share (95%), supervisor's share, weights")
    with cluster("--cpus=1") as folder, Client() as client:
        for trainer in ("lightning", "transformers", "keras"):
            for width, steps, pairs in SIZES:
                command = [PYTHON, HERE / "trainers_job.py", trainer, width, steps, pairs]
                job = client.submit(list(map(str, command)), cwd=folder).wait()
                assert job.state == "succeeded", job.logs()
                runs = json.loads((folder / "runs.json").read_text())
                ratios = [hooked["seconds"] / bare["seconds"] - 1 for hooked, bare in runs]
                step = median(bare["seconds"] for _, bare in runs) / steps
                beside = sum(a["supervisor"] - b["supervisor"] for a, b in runs)
                is_same = len({run["weights"] for pair in runs for run in pair}) == 1
                low, high = interval(ratios)
                print(
                    f"{trainer}, {step * 1e3:.1f}, {median(ratios) * step * 1e6:.0f}, "
                    f"{median(ratios):.2%} ({low:.2%} to {high:.2%}), "
                    f"{beside / (step * steps * pairs):.2%}, {'same' if is_same else 'DIFFER'}",
                    flush=True,
                )


if __name__ == "__main__":
    main()

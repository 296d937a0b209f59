"""Record real learning curves: each example, with random hyperparameters and its usual epochs.

python benchmarks/record_curves.py --seed 1 mlsched/sim/workloads/example-curves.jsonl
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
#: Each example's own learning rate. A run draws from a tenth to five times that.
RATES = {"alexnet": 2e-3, "lstm": 5e-3, "mlp": 2e-3, "resnet": 2e-3, "svm": 1e-2}
BATCH_SIZES = (16, 32, 64, 128)
_EPOCH = re.compile(r"loss:? (\S+?),? val.loss:? (\S+?),? val.acc:? (\S+)", re.IGNORECASE)


def record(family: str, draws: random.Random) -> dict[str, object]:
    options = {
        "lr": float(f"{RATES[family] * 10 ** draws.uniform(-1, 0.7):.2g}"),
        "batch-size": draws.choice(BATCH_SIZES),
        "seed": draws.randrange(10_000),
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    output = subprocess.run(
        [sys.executable, EXAMPLES / f"{family}.py", *flags],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        check=True,
        capture_output=True,
        text=True,
    ).stdout
    columns = zip(*(map(float, epoch) for epoch in _EPOCH.findall(output)), strict=True)
    series = dict(zip(("loss", "val_loss", "val_acc"), columns, strict=True))
    return {"family": family, "flags": " ".join(flags), **series}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=24, help="of each example")
    options = parser.parse_args()
    draws = random.Random(options.seed)
    with options.file.open("w") as file:
        for _ in range(options.runs):
            for family in RATES:
                line = json.dumps(record(family, draws), separators=(",", ":"))
                print(line, file=file, flush=True)


if __name__ == "__main__":
    main()

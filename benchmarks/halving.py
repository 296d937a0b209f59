"""A live sweep of Hugging Face fine-tunings, with and without halving: its winner and its cost.

The arguments are seeds, for the split of the data and the weights of the new layer.
"""

import os
import sys
from itertools import product
from pathlib import Path
from typing import Any

from harness import cluster

from mlsched import Client

HERE = Path(__file__).resolve().parent
PYTHON = os.environ.get("TRAINERS_PYTHON", HERE.parent / ".venv-trainers/bin/python")
COMMAND = [str(PYTHON), str(HERE / "halving_job.py"), "--lr={lr}", "--schedule={schedule}"]
SWEEP = {"lr": [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3], "schedule": ["linear", "constant"]}
STEPS = 200
WAYS: dict[str, dict[str, Any]] = {
    "In full": {},
    "`--stop halving`": {"stop": "halving"},
    "And `--preemptible`": {"stop": "halving", "preemptible": True},
}


def sweep(seed: str, **options: Any) -> list[dict[str, Any]]:
    with cluster(), Client() as client:
        array = client.submit(
            [*COMMAND, f"--seed={seed}"], sweep=SWEEP, steps=STEPS, **options
        ).wait()
        assert array.state == "succeeded", array.message
        return array.leaderboard()


def main() -> None:
    print("| | Winner | Its eval loss | Next best | Steps | Core-hours |\n" + "|---" * 6 + "|")
    for seed, (name, options) in product(sys.argv[1:] or ("0", "1"), WAYS.items()):
        board = sweep(seed, **options)
        steps = sum(row["step"] for row in board) / (STEPS * len(board))
        found = f"{board[0]['parameters']} | {board[0]['best']:.4f} | {board[1]['best']:.4f}"
        hours = sum(row["core_hours"] for row in board)
        print(f"| {name}, seed {seed} | {found} | {steps:.0%} | {hours:.3f} |", flush=True)


if __name__ == "__main__":
    main()

"""A live sweep of Hugging Face fine-tunings, with and without halving: its winner and its cost."""

import os
from pathlib import Path
from typing import Any

from harness import cluster

from mlsched import Client

HERE = Path(__file__).resolve().parent
PYTHON = os.environ.get("TRAINERS_PYTHON", HERE.parent / ".venv-trainers/bin/python")
COMMAND = [str(PYTHON), str(HERE / "halving_job.py"), "--lr={lr}", "--schedule={schedule}"]
SWEEP = {"lr": [3e-6, 1e-5, 3e-5, 1e-4, 2e-4, 5e-4, 1e-3, 3e-3], "schedule": ["linear", "constant"]}
STEPS = 400


def sweep(**options: Any) -> list[dict[str, Any]]:
    with cluster(), Client() as client:
        array = client.submit(COMMAND, sweep=SWEEP, steps=STEPS, cpus=1, **options).wait()
        assert array.state == "succeeded", array.message
        return array.leaderboard()


def main() -> None:
    boards = {
        "In full": sweep(),
        "`--stop halving`": sweep(stop="halving"),
        "And `--preemptible`": sweep(stop="halving", preemptible=True),
    }
    hours = {name: sum(row["core_hours"] for row in board) for name, board in boards.items()}
    print("| | Winner | Its eval loss | Steps | Core-hours |\n|---|---|---|---|---|")
    for name, board in boards.items():
        steps = sum(row["step"] for row in board) / (STEPS * len(board))
        cost = f"{steps:.0%} | {hours[name]:.3f} ({hours[name] / hours['In full']:.0%})"
        print(f"| {name} | {board[0]['parameters']} | {board[0]['best']:.4f} | {cost} |")
    print("The runners-up in full:", *(f"{row['best']:.4f}" for row in boards["In full"][1:4]))


if __name__ == "__main__":
    main()

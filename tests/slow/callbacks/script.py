"""What the two training scripts share: their arguments, their pace and their evidence.

In both, an epoch is ten steps of two batches each.
"""

import argparse
import json
import os
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--save-every", type=float, default=300.0)
parser.add_argument("--hold-at", type=int, help="wait in this step until the job is asked to stop")
parser.add_argument("--crash-at", type=int, help="die while writing this step's checkpoint")
parser.add_argument("--pause", type=float, default=0.0)
parser.add_argument("--package", default="lightning.pytorch")
options = parser.parse_args()

RANK = int(os.environ.get("RANK", 0))
ATTEMPT = int(os.environ.get("MLSCHED_ATTEMPT", 1))
if CHECKPOINTS := os.environ.get("MLSCHED_CHECKPOINT_DIR"):
    (options.folder / "checkpoints").write_text(CHECKPOINTS)


def stepped(step):
    with (options.folder / f"steps-{RANK}").open("a") as file:
        print(ATTEMPT, step, file=file)
    time.sleep(options.pause)
    if ATTEMPT == 1 and step == options.hold_at:
        (options.folder / "holding").touch()
        while not Path(os.environ["MLSCHED_CONTROL_DIR"], "stop").exists():
            time.sleep(0.05)


def saving(step):
    if ATTEMPT == 1 and options.crash_at and step >= options.crash_at:
        Path(CHECKPOINTS, ".draft", "half").write_text("written")
        os._exit(3)


def publish(step, model):
    weights = [float(each.detach().sum()) for each in model.parameters()]
    with (options.folder / f"published-{RANK}").open("a") as file:
        print(json.dumps({"step": step, "weights": weights}), file=file)

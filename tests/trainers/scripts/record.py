"""What the scripts share: their arguments, and files that show what they did.

None of them knows of mlsched. In all of them an epoch is ten steps.
"""

import argparse
import hashlib
import json
import os
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, nargs="+", default=[3], help="of each run in turn")
parser.add_argument("--hold", help="RUN:STEP; wait there while the file `hold` exists")
parser.add_argument("--crash", help="RUN:STEP; die there, once")
parser.add_argument("--variant", default="", help="something that one script does otherwise")
options = parser.parse_args()


def _append(name, content, rank=None):
    with open(f"{name}-{rank or os.environ.get('RANK', 0)}.jsonl", "a") as file:
        print(json.dumps(content), file=file)


def stepped(run, step, rank=None):
    _append("steps", [run, step], rank)
    if options.crash == f"{run}:{step}" and not Path("crashed").exists():
        Path("crashed").touch()
        os._exit(3)
    while options.hold == f"{run}:{step}" and Path("hold").exists():
        Path("holding").touch()
        time.sleep(0.05)


def learning_rate(run, usual):
    """A later run learns too slowly to reach any target."""
    return usual / 1000 if run else usual


def publish(run, arrays, **results):
    weights = hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()
    _append("models", {"run": run, "weights": weights, **results})

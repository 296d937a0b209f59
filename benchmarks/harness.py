"""What the benchmarks share: a throw-away cluster with default settings, and start latency."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from mlsched import Client


def cli(*arguments: str) -> str:
    command = [sys.executable, "-m", "mlsched", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@contextmanager
def cluster(*options: str) -> Iterator[Path]:
    """Yields a scratch folder."""
    with tempfile.TemporaryDirectory(prefix="mlsched-bench-") as folder:
        os.environ.pop("MLSCHED_URL", None)
        os.environ["MLSCHED_HOME"] = f"{folder}/home"
        cli("up", "--detach", *options)
        try:
            yield Path(folder)
        finally:
            cli("down", "--cancel")


def daemons() -> dict[str, psutil.Process]:
    """The processes that `info` lists, by role."""
    listed = json.loads(cli("info", "--json"))["processes"]
    return {each["role"]: psutil.Process(each["pid"]) for each in listed}


def start_latencies_ms(client: Client, folder: Path, count: int) -> list[float]:
    """From the call to `submit` to the job's own reading of the clock, with pauses between jobs."""
    pauses, stamp, latencies = random.Random(0), folder / "stamp", []
    for _ in range(count):
        time.sleep(pauses.uniform(0.05, 0.15))
        began = time.time()
        job = client.submit(["sh", "-c", 'date +%s.%N > "$0"', stamp])
        time.sleep(0.05)  # polling now would compete with the start
        job.wait(60)
        latencies.append((float(stamp.read_text()) - began) * 1000)
    return sorted(latencies)

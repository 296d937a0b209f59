"""How Slurm's commands compare with mlsched's own, and what polling them costs the scheduler."""

import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from harness import cli, cluster, daemons, start_latencies_ms

from mlsched import Client

QUEUED, TRIALS, STARTS = 5000, 21, 60
MLSCHED = str(Path(sys.executable).with_name("mlsched"))


def medians_ms(commands: Sequence[Sequence[object]], folder: Path) -> list[float]:
    """The commands take turns, so that a change of the machine's speed hits all alike."""
    times: list[list[float]] = [[] for _ in commands]
    for _ in range(TRIALS):
        for command, own in zip(commands, times, strict=True):
            began = time.perf_counter()
            subprocess.run(list(map(str, command)), cwd=folder, check=True, capture_output=True)
            own.append((time.perf_counter() - began) * 1000)
    return list(map(statistics.median, times))


def poll(commands: Sequence[Sequence[object]], is_over: threading.Event) -> None:
    while not is_over.wait(1):
        for command in commands:
            subprocess.run(list(map(str, command)), check=True, capture_output=True)


def starts(client: Client, folder: Path, polled: Sequence[Sequence[object]]) -> str:
    is_over, scheduler = threading.Event(), daemons()["scheduler"]
    (poller := threading.Thread(target=poll, args=(polled, is_over))).start()
    before = sum(scheduler.cpu_times()[:2])
    median = statistics.median(start_latencies_ms(client, folder, STARTS))
    used = sum(scheduler.cpu_times()[:2]) - before
    is_over.set()
    poller.join()
    return f"start p50 {median:.1f} ms, scheduler's CPU {used / STARTS * 1000:.1f} ms a job"


if __name__ == "__main__":
    with cluster() as folder, Client() as client:
        cli("slurm-commands", str(folder))
        (script := folder / "job.sbatch").write_text("#!/bin/sh\n#SBATCH --hold\ntrue\n")
        pairs: dict[str, Sequence[Sequence[object]]] = {
            "a command": (
                [folder / "sbatch", "-H", "--wrap=true"],
                [MLSCHED, "submit", "--hold", "--", "true"],
            ),
            "a script": ([folder / "sbatch", script], [MLSCHED, "submit", script]),
        }
        for name, pair in pairs.items():
            print("{}: sbatch {:.0f} ms, submit {:.0f} ms".format(name, *medians_ms(pair, folder)))
        cli("cancel", *(job.id for job in client.jobs()))
        cores = client.nodes()[0]["cpus"]
        client.submit(["sleep", "3600"])
        for _ in range(QUEUED):  # each needs the whole node, so one core stays free for others
            client.submit(["true"], cpus=cores, urgency=1)
        listing = medians_ms([[folder / "squeue"], [MLSCHED, "status"]], folder)
        print("{} jobs: squeue {:.0f} ms, status {:.0f} ms".format(QUEUED, *listing))
        pollers: list[list[object]] = [[folder / "squeue"], [folder / "sacct", "-X", "-P"]]
        for polled in ([], pollers) * 2:
            print(f"{'polled' if polled else 'alone'}: {starts(client, folder, polled)}")

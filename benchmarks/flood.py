"""What a job that prints 1 GB and reports a million losses costs everyone else."""

import sys
import threading
import time
from contextlib import suppress
from statistics import median

import psutil
from harness import cluster, daemons, start_latencies_ms

from mlsched import Client

FLOOD = """
import mlsched, sys
for step in range(1_000_000):
    loss = 1 / (step + 1)
    mlsched.report(step=step, loss=loss)
    sys.stdout.write(f"step {step} loss {loss:.6f} ".ljust(1023, "x") + "\\n")
"""


def main() -> None:
    with cluster() as folder, Client() as client:
        quiet = start_latencies_ms(client, folder, 100)
        processes = daemons()
        before = {role: process.memory_info().rss for role, process in processes.items()}
        flood = client.submit([sys.executable, "-c", FLOOD])
        while not (flood.refresh().tasks and flood.tasks[0]["pid"]):
            time.sleep(0.01)
        processes["supervisor"] = psutil.Process(psutil.Process(flood.tasks[0]["pid"]).ppid())
        before["supervisor"] = processes["supervisor"].memory_info().rss
        peaks, done = dict(before), threading.Event()

        def watch() -> None:
            while not done.wait(0.1):
                for role, process in processes.items():
                    with suppress(psutil.NoSuchProcess):
                        peaks[role] = max(peaks[role], process.memory_info().rss)

        watcher = threading.Thread(target=watch)
        watcher.start()
        loud: list[float] = []
        while not flood.refresh().finished_at:
            batch = start_latencies_ms(client, folder, 5)
            loud += [] if flood.refresh().finished_at else batch
        done.set()
        watcher.join()
        points, seconds = flood.metrics(), (flood.finished_at or 0) - (flood.started_at or 0)
        print(
            f"the flood {flood.state} in {seconds:.0f} s; "
            f"{len(points)} points kept, to step {points[-1]['step']}"
        )
        print(
            f"another job's start, p50: {median(quiet):.1f} ms before, {median(loud):.1f} ms "
            "during "
            f"({len(loud)} jobs): {median(loud) / median(quiet):.2f}x"
        )
        for role, peak in peaks.items():
            print(f"peak growth of the {role}: {(peak - before[role]) / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()

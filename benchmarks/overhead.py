"""The cost of the scheduler itself: how soon a job starts, and what an idle cluster holds."""

import time
from statistics import median

from harness import cluster, daemons, start_latencies_ms

from mlsched import Client

JOBS = 200
IDLE_SECONDS = 20


def main() -> None:
    began = time.monotonic()
    with cluster() as folder, Client() as client:
        client.submit(["true"]).wait(60)
        print(f"cold start to first finished job: {time.monotonic() - began:.2f} s")
        latencies = start_latencies_ms(client, folder, JOBS)
        print(
            f"connected client to process start, {JOBS} jobs: "
            f"p50 {median(latencies):.1f} ms, p95 {latencies[int(JOBS * 0.95)]:.1f} ms"
        )
        keeper = daemons()["redis"].parent()
        assert keeper is not None
        processes = [keeper, *keeper.children(recursive=True)]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(IDLE_SECONDS)
        busy = sum(sum(process.cpu_times()[:2]) for process in processes) - before
        resident = sum(process.memory_info().rss for process in processes)
        print(
            f"idle memory, RSS summed over {len(processes)} processes: {resident / 2**20:.0f} MiB"
        )
        print(f"idle CPU: {busy / IDLE_SECONDS:.1%} of one core")


if __name__ == "__main__":
    main()

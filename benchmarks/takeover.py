"""How long jobs wait when the leading scheduler dies or freezes and a standby takes over."""

import signal
import subprocess
import sys
import time

from harness import cluster, daemons

from mlsched import Client

TRIALS = 3


def outage_seconds(fault: signal.Signals) -> float:
    with cluster(), Client() as client:
        command = [sys.executable, "-m", "mlsched", "scheduler"]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as standby:
            assert standby.stderr is not None
            standby.stderr.readline()  # it says that it stands by
            leader = daemons()["scheduler"]
            manager = leader.parent()
            assert manager is not None
            manager.suspend()  # or its own restart of the leader would compete
            leader.send_signal(fault)
            began = time.monotonic()
            client.submit(["true"]).wait(60)
            seconds = time.monotonic() - began
            leader.resume()
            manager.resume()
            standby.terminate()
    return seconds


if __name__ == "__main__":
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        longest = max(outage_seconds(fault) for _ in range(TRIALS))
        print(f"from {fault.name} to the next finished job, longest of {TRIALS}: {longest:.1f} s")

"""Why a task ended."""

import re
import signal

from .ending import EARLY_STOPS, Ending
from .launch import Launch
from .memory import MemoryGuard

_OUT_OF_MEMORY = re.compile(
    rb"CUDA (?:error: )?out of memory|OutOfMemoryError|^[\w.]*MemoryError\b", re.M
)


def judge(
    status: int, ending: Ending, memory: MemoryGuard, launch: Launch, last_output: bytes
) -> tuple[str | None, str | None]:
    """A reason and a message. `status` is negative for a signal."""
    if ending.cause == "out_of_memory" or (status and memory.cgroup_killed()):
        return "out_of_memory", f"used more than its {launch.mem_mib}M of memory; raise --mem"
    asked = ending.forced or ending.heard
    if ending.cause == "time_limit" and asked:
        return "time_limit", f"ran past its limit of {launch.time_seconds:g}s; raise --time"
    if ending.cause == "node_lost" and asked:
        return "node_lost", "its node was shutting down, or had been given up"
    # A job that crashes while saving for an early stop has not succeeded.
    raised = status == 1 and b"Traceback (most recent call last)" in last_output
    crashed = status and (raised or not ending.forced) and ending.cause in EARLY_STOPS
    if ending.cause and asked and not crashed:
        return ending.cause, None
    if status == 0:
        return None, None
    if status == -signal.SIGKILL and memory.machine_killed():
        return "out_of_memory", "the machine ran out of memory, and the kernel killed the job"
    if _OUT_OF_MEMORY.search(b"\n".join(last_output.splitlines()[-8:])):
        return "out_of_memory", "the program reported that it ran out of memory"
    if status < 0:
        return "exit_code", f"killed by signal {-status} ({signal.strsignal(-status)})"
    return "exit_code", f"exited with status {status}"

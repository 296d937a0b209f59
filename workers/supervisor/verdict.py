"""Why a task ended."""

import re
import signal

from .early_stop import EarlyStops
from .ending import Ending
from .isolation import Isolation
from .launch import Launch

_OUT_OF_MEMORY = re.compile(rb"OutOfMemoryError|^[\w.]*MemoryError\b|can't allocate memory", re.M)
#: The last line of a rank's traceback.
_RANK_OUT_OF_MEMORY = re.compile(
    rb"^(?:\[\w+\]: ?)*(?:[\w.]*MemoryError\b|[\w.]+Error: .*(?:out of|can't allocate) memory)",
    re.M,
)
#: What torch, CuPy, TensorFlow and JAX say when it is a GPU that has no memory left.
_GPU_IS_FULL = re.compile(
    rb"CUDA (?:error: )?out of memory|(?:torch|cupy)[\w.]*\.OutOfMemoryError|_STATUS_ALLOC_FAILED"
    rb"|OOM when allocating .*GPU|RESOURCE_EXHAUSTED: Out of memory while trying to allocate"
)
GPU_IS_FULL = "the program reported that it ran out of memory on a GPU"
#: torchrun exits with 1 and a traceback of its own, whatever became of its ranks.
_LAUNCHER_FAILED = b"ChildFailedError"
_TRACEBACK = b"Traceback (most recent call last)"
_SIGNALLED = {n for number in (signal.SIGTERM, signal.SIGKILL) for n in (-number, 128 + number)}

Verdict = tuple[str | None, str | None]


def judge(
    status: int,
    ending: Ending,
    early: EarlyStops,
    isolation: Isolation,
    launch: Launch,
    last_output: bytes,
) -> Verdict:
    """Return the reason and the message for a task's end. `status` is negative for a signal."""
    if ending.cause == "out_of_memory" or (status and isolation.killed_for_memory()):
        return (
            "out_of_memory",
            f"used more than its {launch.mem_mib}M of memory; raise --mem"
            if launch.mem_mib
            else None,
        )
    asked = ending.forced or ending.heard
    if ending.cause == "time_limit" and asked:
        return "time_limit", f"ran past its limit of {launch.time_seconds or 0:g}s"
    if ending.cause == "node_lost" and asked:
        return "node_lost", "its node was shutting down, or had been given up"
    if ending.cause and asked:
        return ending.cause, None
    if status == 0:
        return early.cause, None
    if early.cause and _was_our_doing(status, early, last_output):
        unrun = "its training did not exit with 0 when stopped, so nothing after a && has run"
        return early.cause, unrun if early.is_under_shell else None
    return _failure(status, isolation, last_output)


def _was_our_doing(status: int, early: EarlyStops, last_output: bytes) -> bool:
    """Whether the early stop caused this status, and not a crash while saving or afterwards."""
    if not early.signalled:
        return False
    handled = any(each.handles_sigterm for each in early.signalled.values())
    if _LAUNCHER_FAILED in last_output:
        return not handled or last_output.count(_TRACEBACK) <= 1
    has_raised = status == 1 and _TRACEBACK in last_output[-4096:]
    return status in _SIGNALLED or not (early.is_under_shell or has_raised)


def _failure(status: int, isolation: Isolation, last_output: bytes) -> Verdict:
    has_ranks = _LAUNCHER_FAILED in last_output
    was_killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL)
    if (was_killed or (has_ranks and b"SIGKILL" in last_output)) and isolation.machine_killed():
        return "out_of_memory", "the machine ran out of memory, and the kernel killed the job"
    last_lines = last_output.splitlines()[-8:]
    of_ranks = filter(_RANK_OUT_OF_MEMORY.search, last_output.splitlines() if has_ranks else ())
    ending = b"\n".join([*last_lines, *of_ranks])
    if _GPU_IS_FULL.search(ending):
        return "out_of_memory", GPU_IS_FULL
    if _OUT_OF_MEMORY.search(ending) or (has_ranks and _RANK_OUT_OF_MEMORY.search(ending)):
        return "out_of_memory", "the program reported that it ran out of memory"
    if status < 0:
        return "exit_code", f"killed by signal {-status} ({signal.strsignal(-status)})"
    return "exit_code", f"exited with status {status}"

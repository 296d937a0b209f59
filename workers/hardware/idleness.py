"""How long a task has done nothing: no computing, no files read or written, no output, no input."""

from typing import NamedTuple

#: An idle Jupyter or editor stays below these, although it polls.
_BUSY_CORES, _BUSY_BYTES_A_SECOND, BUSY_GPU_PERCENT = 0.05, 64 * 1024, 2
#: CPU time is counted in hundredths of a second, so shorter spans say little.
_LEAST_SPAN_SECONDS = 1.0


class Activity(NamedTuple):
    at: float
    cpu_seconds: float
    io_bytes: int
    #: Anything that changes when the task prints or reports, or when its owner types.
    traces: object
    is_gpu_busy: bool


class Idleness:
    """It counts from its first sample, so a restart of the node never makes a task seem idle."""

    def __init__(self, first: Activity) -> None:
        self._before, self._active_at = first, first.at

    def seconds(self, now: Activity) -> float:
        before = self._before
        span = max(now.at - before.at, _LEAST_SPAN_SECONDS)
        if (
            now.is_gpu_busy
            or now.traces != before.traces
            or abs(now.cpu_seconds - before.cpu_seconds) >= _BUSY_CORES * span
            or abs(now.io_bytes - before.io_bytes) >= _BUSY_BYTES_A_SECOND * span
        ):
            self._active_at = now.at
        if now.at - before.at >= _LEAST_SPAN_SECONDS:
            self._before = now
        return round(now.at - self._active_at, 1)

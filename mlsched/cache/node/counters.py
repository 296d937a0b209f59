"""The processor's own counters for a job's threads, through perf_event_open."""

import ctypes
import os
import platform
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

#: Types and numbers from linux/perf_event.h: instructions, cycles and last-level cache misses.
EVENTS = ((0, 1), (0, 0), (0, 3))
LINE_BYTES = 64
_SYSCALL = {"x86_64": 298, "aarch64": 241, "ppc64le": 319}.get(platform.machine())
_INHERIT, _EXCLUDE_KERNEL, _EXCLUDE_HYPERVISOR = 1 << 1, 1 << 5, 1 << 6
_CLOSE_ON_EXEC = 8
#: Also read the times enabled and running, to scale counts when counters are multiplexed.
_READ_FORMAT = 3
#: Each thread takes one file descriptor per event.
_MAX_THREADS = 128


def _open(event: tuple[int, int], thread: int) -> int:
    flags = _INHERIT | _EXCLUDE_KERNEL | _EXCLUDE_HYPERVISOR
    attributes = struct.pack("IIQQQQQ16x", event[0], 64, event[1], 0, 0, _READ_FORMAT, flags)
    arguments = map(ctypes.c_long, (thread, -1, -1, _CLOSE_ON_EXEC))
    call = ctypes.CDLL(None, use_errno=True).syscall
    descriptor = int(call(ctypes.c_long(_SYSCALL), attributes, *arguments)) if _SYSCALL else -1
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "cannot open a performance counter")
    return descriptor


def exist() -> bool:
    try:
        for event in EVENTS[:2]:
            os.close(_open(event, 0))
    except OSError:
        return False
    return True


def _threads(pids: Iterable[int]) -> list[int]:
    """The ids of these processes' threads, the busiest first."""
    ticks = {}
    for pid in pids:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with open(f"/proc/{pid}/task/{thread}/stat", "rb") as stat:
                    ticks[int(thread)] = int(stat.read().rpartition(b")")[2].split()[11])
    return sorted(ticks, key=ticks.__getitem__, reverse=True)[:_MAX_THREADS]


def _total(descriptors: Sequence[int]) -> float:
    readings = (struct.unpack("QQQ", os.read(descriptor, 24)) for descriptor in descriptors)
    return float(sum(count * enabled / running for count, enabled, running in readings if running))


@contextmanager
def counting(pids: Iterable[int]) -> Iterator[list[float]]:
    """Count `EVENTS` during the block. The yielded list gets their totals when the block ends."""
    totals: list[float] = []
    opened: list[list[int]] = [[] for _ in EVENTS]
    with ExitStack() as stack:
        for thread in _threads(pids):
            with suppress(OSError):
                for event, descriptors in zip(EVENTS, opened, strict=True):
                    descriptors.append(_open(event, thread))
                    stack.callback(os.close, descriptors[-1])
        yield totals
        totals += map(_total, opened)

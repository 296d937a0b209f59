"""Telling an overloaded node from one that is merely busy.

Tasks that use all they booked are healthy. Contention is when they cannot: outsiders take their
cores, memory stalls or swaps, a shared GPU is filled beyond its bookings, or a link is saturated.
"""

from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

FULL_PERCENT = 90.0
#: The share of the booked cores that outsiders must take.
STOLEN_PERCENT = 25.0
#: The share of time in which all work was stalled on memory.
STALLED_PERCENT = 10.0
SWAP_IN_BYTES_PER_SECOND = 4 << 20
_PRESSURE = Path("/proc/pressure/memory")


class Counters(NamedTuple):
    at: float
    swapped_in: int
    #: Bytes sent and received, by link.
    links: dict[str, tuple[int, int]]


def read_counters(now: float) -> Counters:
    links, swapped_in = {}, 0
    with suppress(OSError):
        counts = psutil.net_io_counters(pernic=True)
        links = {name: (count.bytes_sent, count.bytes_recv) for name, count in counts.items()}
        swapped_in = psutil.swap_memory().sin
    return Counters(now, swapped_in, links)


def link_percent(before: Counters, after: Counters) -> float:
    """The use of the busiest link whose speed is known, in its busier direction."""
    seconds, busiest = max(after.at - before.at, 0.1), 0.0
    with suppress(OSError):
        for name, link in psutil.net_if_stats().items():
            if link.speed > 0 and name in before.links and name in after.links:
                moved = max(
                    b - a for a, b in zip(before.links[name], after.links[name], strict=True)
                )
                busiest = max(busiest, 100 * 8 * moved / seconds / (link.speed * 1e6))
    return round(busiest, 1)


def memory_is_short(before: Counters, after: Counters) -> bool:
    seconds = max(after.at - before.at, 0.1)
    if (after.swapped_in - before.swapped_in) / seconds > SWAP_IN_BYTES_PER_SECOND:
        return True
    with suppress(OSError, IndexError, ValueError):  # not every kernel reports pressure
        return float(_PRESSURE.read_text().split("full avg10=")[1].split()[0]) > STALLED_PERCENT
    return False


def cores_are_stolen(booked_busy_percents: list[float], own_percent: float) -> bool:
    busy, cores = sum(booked_busy_percents), len(booked_busy_percents)
    return busy > FULL_PERCENT * cores and busy - own_percent > STOLEN_PERCENT * cores


class Sustained:
    """Reports a shortage only once it has lasted. The clock restarts when a task leaves."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: dict[str, float] = {}
        self._tasks: Set[str] = set()

    def update(self, short_of: Iterable[str], tasks: Set[str], now: float) -> tuple[str, ...]:
        earlier = self._since if self._tasks <= tasks else {}
        self._since = {resource: earlier.get(resource, now) for resource in short_of if tasks}
        self._tasks = tasks
        return tuple(name for name, since in self._since.items() if now - since >= self._seconds)

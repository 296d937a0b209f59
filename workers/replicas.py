"""Identical replicas on one machine, as compose starts them, dividing it through lock files.

Each takes the lowest free ordinal, which gives it its name, and then locks the devices of its
share. When their number changes, each takes its new share as soon as it is idle.
"""

import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import structlog

from mlsched.local.locks import is_locked, try_lock

from .hardware.devices import Share

log = structlog.get_logger()

#: How long replicas that were started together need to see each other.
SETTLE_SECONDS = 2.0
_ORDINAL_VARIABLE = "MLSCHED_SEAT"


def _take_ordinal(folder: Path) -> int:
    """Lock the lowest free ordinal. The lock survives a re-exec, so peers see no change."""
    kept_by, _, kept = os.environ.get(_ORDINAL_VARIABLE, "").partition(":")
    if kept_by == str(os.getpid()):
        return int(kept)
    number = 1
    while (lock := try_lock(folder / f"seat-{number}")) is None:
        number += 1
    os.set_inheritable(lock, True)
    os.environ[_ORDINAL_VARIABLE] = f"{os.getpid()}:{number}"
    return number


class NodeReplica:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.number = _take_ordinal(folder)
        self._share = Share()
        self._outdated_since: float | None = None

    def claim(self, devices_of: Callable[[Share], Iterable[str] | None]) -> Share:
        """Wait for this replica's devices. `devices_of` gives None if a share has none."""
        time.sleep(SETTLE_SECONDS)
        announced = False
        while True:
            self._share = self._current_share()
            devices = devices_of(self._share)
            locks = [try_lock(self._folder / device) for device in devices or ()]
            if devices is not None and None not in locks:
                return self._share
            for lock in filter(None, locks):
                os.close(lock)
            if not announced:
                log.info("waiting for other replicas to give up cores", replica=self.number)
                announced = True
            time.sleep(1)

    def is_outdated(self) -> bool:
        """Whether this replica's share has been out of date for longer than a restart takes."""
        if self._current_share() == self._share:
            self._outdated_since = None
            return False
        self._outdated_since = self._outdated_since or time.monotonic()
        return time.monotonic() - self._outdated_since > 2 * SETTLE_SECONDS

    def _current_share(self) -> Share:
        ordinals = self._folder.glob("seat-*")
        taken = [int(path.name.removeprefix("seat-")) for path in ordinals if is_locked(path)]
        # Replicas beyond the number of CPUs take no part in the division.
        return Share(
            sorted(taken).index(self.number), min(len(taken), len(os.sched_getaffinity(0)))
        )

"""Collecting reference cycles without long pauses.

Python's own schedule would now and then look through every job, which takes half a second with
100,000 of them. Records have no cycles, so each object is looked at once while it is new, and all
of them only rarely.
"""

import gc
import time

_SECONDS, _THOROUGH_SECONDS = 0.05, 3600.0


class Garbage:
    def __init__(self) -> None:
        gc.disable()
        self._collected_at = self._thorough_at = time.monotonic()

    def collect(self) -> None:
        """Collect the objects made since the last call. Call it often, to keep pauses short."""
        if time.monotonic() - self._collected_at < _SECONDS:
            return
        self._collected_at = time.monotonic()
        if time.monotonic() - self._thorough_at > _THOROUGH_SECONDS:
            gc.unfreeze()
            self._thorough_at = time.monotonic()
        gc.collect()
        gc.freeze()

    def keep_all(self) -> None:
        gc.freeze()

"""Polling that backs off, and that sits out a restart of the cluster."""

import time
from types import TracebackType

from mlsched.errors import Refused, Unreachable

OUTAGE_SECONDS = 30.0


class Backoff:
    """A growing pause. As a context, it swallows `Unreachable` for up to OUTAGE_SECONDS."""

    def __init__(self) -> None:
        self._away_since: float | None = None
        self._pause_seconds = 0.002

    def pause(self) -> None:
        time.sleep(self._pause_seconds)
        self._pause_seconds = min(0.1, self._pause_seconds * 1.3)

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, Unreachable) or isinstance(error, Refused):
            self._away_since = None
            return False
        self._away_since = self._away_since or time.monotonic()
        time.sleep(0.2)
        return time.monotonic() - self._away_since < OUTAGE_SECONDS

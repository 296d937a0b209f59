"""Feeding a job's output to the detector, at a bounded cost however much the job prints."""

import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .detect import Detector
from .phrases import Values

MAX_LINE_BYTES = 4096
#: The share of a core that parsing may take once its burst is spent. Past that, lines are sampled.
CPU_SHARE = 0.1
BURST_CPU_SECONDS = 3.0
_SPENT_SECONDS = 0.02
_PARSE_CPU_SECONDS = 5.0


class _TooSlow(Exception):
    pass


def _interrupt(*_: object) -> None:
    raise _TooSlow


@contextmanager
def _cpu_limit() -> Iterator[None]:
    """A user's pattern can backtrack for hours, and the job must stay stoppable."""
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _PARSE_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class Scanner:
    def __init__(self, detector: Detector, warn: Callable[[str], None]) -> None:
        self._detector: Detector | None = detector
        self._warn = warn
        self._partial = b""
        self._allowance = BURST_CPU_SECONDS
        self._allowed_at = time.monotonic()

    def feed(self, data: bytes) -> list[Values]:
        if self._detector is None:
            return []
        data = self._partial + data
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._partial = data[cut : cut + MAX_LINE_BYTES]
        lines = self._affordable(self._candidates(data[:cut], self._detector.cues))
        if not lines:
            return []
        began = time.process_time()
        try:
            with _cpu_limit():
                found = [
                    self._detector.read(
                        line[:MAX_LINE_BYTES].decode(errors="replace").rstrip("\r\n"),
                        redrawn=line.endswith(b"\r"),
                    )
                    for line in lines
                ]
        except _TooSlow:
            self._detector = None
            self._warn("searching this output for the metric takes too long, and has been stopped")
            return []
        self._allowance -= time.process_time() - began
        return [values for points in found for values in points]

    def finish(self) -> list[Values]:
        last = self.feed(b"\n") if self._partial else []
        return last + (self._detector.finish() if self._detector else [])

    @staticmethod
    def _candidates(data: bytes, cues: tuple[bytes, ...]) -> list[bytes]:
        lowered = data.lower()
        present = [cue for cue in cues if cue in lowered]
        if cues and not present:
            return []
        lines = data.splitlines(keepends=True)
        if not cues:
            return lines
        has_cue = re.compile(b"|".join(map(re.escape, present)), re.IGNORECASE).search
        return list(filter(has_cue, lines))

    def _affordable(self, lines: list[bytes]) -> list[bytes]:
        now = time.monotonic()
        earned, self._allowed_at = (now - self._allowed_at) * CPU_SHARE, now
        self._allowance = min(BURST_CPU_SECONDS, max(0.0, self._allowance) + earned)
        if self._allowance > _SPENT_SECONDS:
            return lines
        return [line for line in lines[:-1] if b"val" in line and b"loss" in line][-1:] + lines[-1:]

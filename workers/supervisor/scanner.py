"""Feeding a job's output to the detector, at a bounded cost however much the job prints."""

import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .detect import Detector, Values

MAX_LINE_BYTES = 4096
#: Lines parsed per second once the burst is spent. Past that, only the latest of each read are.
LINES_PER_SECOND = 2000
BURST_LINES = 30_000
_PARSE_CPU_SECONDS = 2.0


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
        self._allowance = float(BURST_LINES)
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
        return [values for values in found if values]

    def finish(self) -> list[Values]:
        return self.feed(b"\n") if self._partial else []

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
        earned = (now - self._allowed_at) * LINES_PER_SECOND
        self._allowance, self._allowed_at = min(BURST_LINES, self._allowance + earned), now
        if len(lines) > self._allowance:
            rare = [line for line in lines[:-2] if b"val" in line][-1:]
            lines = rare + lines[-2:]
        self._allowance = max(0.0, self._allowance - len(lines))
        return lines

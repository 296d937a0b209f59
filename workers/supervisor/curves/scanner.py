"""Feeding a job's output to the parser, at a bounded cost however much the job prints."""

import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .columns import ROW
from .marks import Values
from .parser import LogParser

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
    """Raise _TooSlow if the block takes too long, as a user's pattern can backtrack for hours."""
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _PARSE_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class Scanner:
    def __init__(
        self, parser: LogParser, warn: Callable[[str], None], is_live: bool = True
    ) -> None:
        """Unless `is_live`, every line is parsed, since no job pays for the time."""
        self._is_live = is_live
        self._parser: LogParser | None = parser
        self._warn = warn
        self._partial = b""
        self._allowance = BURST_CPU_SECONDS
        self._allowed_at = time.monotonic()

    def feed(self, data: bytes) -> list[Values]:
        if self._parser is None:
            return []
        data = self._partial + data
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._partial = data[cut : cut + MAX_LINE_BYTES]
        parser = self._parser
        has_cue = _cue_finder(data[:cut], parser.cues)
        if not (has_cue or parser.tables.is_open):
            return []
        # Whether a row matters is known only once the lines before it have been read.
        lines = [
            (line, is_cued)
            for line in data[:cut].splitlines(keepends=True)
            if (is_cued := bool(has_cue and has_cue(line))) or ROW.match(line)
        ]
        if not self._is_affordable():
            lines = _sampled([each for each in lines if each[1] or parser.tables.is_open])
        began = time.process_time()
        try:
            with _cpu_limit():
                found = [
                    parser.read(
                        line[:MAX_LINE_BYTES].decode(errors="replace").rstrip("\r\n"),
                        redrawn=line.endswith(b"\r"),
                    )
                    for line, is_cued in lines
                    if is_cued or parser.tables.is_open
                ]
        except _TooSlow:
            self._parser = None
            self._warn("searching this output for the metric takes too long, and has been stopped")
            return []
        self._allowance -= time.process_time() - began
        return [values for points in found for values in points]

    def finish(self) -> list[Values]:
        last = self.feed(b"\n") if self._partial else []
        return last + (self._parser.finish() if self._parser else [])

    def _is_affordable(self) -> bool:
        now = time.monotonic()
        earned, self._allowed_at = (now - self._allowed_at) * CPU_SHARE, now
        self._allowance = min(BURST_CPU_SECONDS, max(0.0, self._allowance) + earned)
        return self._allowance > _SPENT_SECONDS or not self._is_live


def _cue_finder(data: bytes, cues: tuple[bytes, ...]) -> Callable[[bytes], object] | None:
    """Return a test for lines with a cue, or None if no line has one. No cues match all."""
    lowered = data.lower()
    present = [cue for cue in cues if cue in lowered]
    if cues and not present:
        return None
    return re.compile(b"|".join(map(re.escape, present)), re.IGNORECASE).search


def _sampled(lines: list[tuple[bytes, bool]]) -> list[tuple[bytes, bool]]:
    """The last line, the last with a loss, and the last with a validation loss."""
    losses = [index for index, (line, _) in enumerate(lines) if b"oss" in line]
    held_out = [index for index in losses if b"val" in lines[index][0]]
    return [lines[i] for i in sorted({*losses[-1:], *held_out[-1:], len(lines) - 1}) if i >= 0]

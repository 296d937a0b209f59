"""A progress bar on stderr, where that is a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_WIDTH = 30


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many are done."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    drawn_at = -1.0

    def show(done: int) -> None:
        nonlocal drawn_at
        if (now := time.monotonic()) - drawn_at >= 0.1:
            drawn_at, bar = now, "#" * (_WIDTH * done // total)
            print(
                f"\r{label} [{bar:<{_WIDTH}}] {done}/{total}", end="", file=sys.stderr, flush=True
            )

    show(0)
    try:
        yield show
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)

"""Printing. Results go to stdout and messages to stderr, with control characters escaped."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import Any

from mlsched.api.display import printable
from mlsched.model.wording import csv_cell

UNANSWERED = "the scheduler has not answered; the order is stored, and it will be carried out"
_BAR_WIDTH = 30
_COLOURS = {
    **dict.fromkeys(("running", "succeeded", "up", "ok"), 32),
    **dict.fromkeys(("starting", "stopping", "suspended", "note"), 33),
    **dict.fromkeys(("failed", "unreachable", "down", "problem"), 31),
}


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def discard_output() -> None:
    """Point stdout at /dev/null, so that the last flush cannot fail when nobody reads it."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def print_json(content: object) -> None:
    import msgspec  # after `main` has prepared its import

    # msgspec writes a number that is not finite as null.
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    import csv

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(map(csv_cell, row) for row in (header, *rows))


def cell(value: object) -> str:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.4g}"
    return "-" if value is None else str(value)


def _padded(column: Sequence[Any]) -> Iterator[str]:
    """Pad a column's cells. Each distinct text is padded once, as long tables repeat many."""
    try:
        texts = set(column)
        is_plain = "".join(texts).isprintable()
    except TypeError:
        is_plain = False
    if not is_plain:
        texts = set(column := [printable(cell(value)) for value in column])
    padded = map(str.ljust, texts, repeat(max(map(len, texts))))
    return map(dict(zip(texts, padded, strict=True)).__getitem__, column)


def table_lines(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> list[str]:
    columns = map(_padded, zip(*([header, *rows] if header else rows), strict=True))
    return list(map(str.rstrip, map("  ".join, zip(*columns, strict=True))))


def coloured(line: str) -> str:
    """A line of a table, with the cells that hold a state in colour."""
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return line
    cells = line.split("  ")
    return "  ".join(
        f"\x1b[{code}m{cell}\x1b[0m" if (code := _COLOURS.get(cell.strip())) else cell
        for cell in cells
    )


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    lines = table_lines(header, rows)
    print("\n".join(map(coloured, lines) if sys.stdout.isatty() else lines))


def clock(moment: float | None) -> str | None:
    return None if moment is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar. Yields a function to call with the number that are done."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    drawn_at = -1.0

    def show(done: int) -> None:
        nonlocal drawn_at
        if (now := time.monotonic()) - drawn_at >= 0.1:
            drawn_at, bar = now, "#" * (_BAR_WIDTH * done // total)
            print(
                f"\r{label} [{bar:<{_BAR_WIDTH}}] {done}/{total}",
                end="",
                file=sys.stderr,
                flush=True,
            )

    show(0)
    try:
        yield show
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)

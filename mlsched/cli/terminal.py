"""Printing. Results go to stdout and messages to stderr, and users' text stays text."""

import os
import sys
import time
from collections.abc import Iterable, Sequence

from mlsched.client.display import printable

_COLOURS = {
    **dict.fromkeys(("running", "succeeded", "up", "ok"), 32),
    **dict.fromkeys(("starting", "stopping", "note"), 33),
    **dict.fromkeys(("failed", "unreachable", "down", "problem"), 31),
}


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def discard_output() -> None:
    """For when nobody reads stdout, so that not even the last flush fails."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def print_json(content: object) -> None:
    import msgspec

    # msgspec writes a number that is not finite as null.
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.4g}"
    return printable(str(value))


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    table = [[_cell(value) for value in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")

    def pad(text: str, width: int) -> str:
        padded = text.ljust(width)
        return f"\x1b[{_COLOURS[text]}m{padded}\x1b[0m" if colour and text in _COLOURS else padded

    print("\n".join("  ".join(map(pad, row, widths)).rstrip() for row in table))


def clock(moment: float | None) -> str | None:
    return None if moment is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."

"""`top`: the nodes and the queue, redrawn in place."""

import os
import select
import shutil
import signal
import sys
import termios
import time
import tty
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from mlsched.api import arrays
from mlsched.api.display import printable
from mlsched.api.nodes import gpu_types, node_view, node_views
from mlsched.api.session import Session
from mlsched.api.views import by_interest, job_view
from mlsched.cli.jobs.table import HEADER, job_rows
from mlsched.cli.parser import Parser, checked
from mlsched.cli.terminal import coloured, print_json, table_lines
from mlsched.errors import Refused, Unreachable
from mlsched.model import values, wording

_LEVELS = "\u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"
_ASCII_LEVELS = "_.:-=+*#"
_MOST_MARKS = 32
_KEYS = "q quit   m mine or all   j k scroll"
_SCROLL = {
    b"j": 1,
    b"\x1b[B": 1,
    b"k": -1,
    b"\x1b[A": -1,
    b" ": 10,
    b"\x1b[6~": 10,
    b"\x1b[5~": -10,
}


def top(parser: Parser) -> None:
    parser.add_argument(
        "--interval",
        type=checked(values.positive_seconds),
        default=2.0,
        metavar="DURATION",
        help="the time between redraws (default 2s)",
    )
    parser.add_argument("--once", action="store_true", help="print the screen once, and exit")
    arguments = parser.read()
    screen = _Screen(Session(arguments.url))
    if arguments.json:
        jobs = [job_view(job, screen.cluster) for job in screen.jobs]
        print_json({"nodes": node_views(screen.cluster), "jobs": jobs})
    elif arguments.once or not (sys.stdout.isatty() and sys.stdin.isatty()):
        print("\n".join(screen.lines(sys.maxsize)))
    else:
        with _whole_terminal() as resized:
            _watch(screen, arguments.interval, resized)


class _Screen:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.mine, self.skipped, self.problem = False, 0, ""
        self.read()

    def read(self) -> None:
        self.cluster, self.jobs = self._session.overview(), by_interest(self._session.jobs(False))

    def lines(self, height: int) -> list[str]:
        cluster, user = self.cluster, self._session.user
        jobs = [job for job in self.jobs if job.user == user or not self.mine]
        problem = self.problem or (
            "" if cluster.scheduler_running else "the scheduler is not running"
        )
        tally = arrays.tally(job for job in jobs if not job.state.finished) or "no unfinished jobs"
        if idle := [j for j in jobs if j.holds_devices and j.attempts[-1].idle_since]:
            gpus = sum(job.spec.total_gpus for job in idle)
            tally += f"; {len(idle)} idle" + f", holding {wording.count(gpus, 'GPU')}" * bool(gpus)
        lines = [printable(f"mlsched  {time.strftime('%T')}  {tally}  {problem}".rstrip()), ""]
        nodes = list(cluster.nodes.values())
        shown = nodes[: max(1, height // 3 - 2)]
        header = ("NODE", "STATE", "CORES", "CORE USE", "GPUS", "GPU USE", "MEMORY")
        kinds = gpu_types(cluster)
        lines += table_lines(header, (_node_row(node_view(node, cluster, kinds)) for node in shown))
        lines.append(f"and {len(nodes) - len(shown)} more" if len(nodes) > len(shown) else "")
        room = max(1, height - len(lines) - 1)
        rows = list(islice(job_rows(jobs, cluster), min(sys.maxsize, self.skipped + room)))
        self.skipped = max(0, len(rows) - room)
        return lines + table_lines(HEADER, rows[self.skipped :])


def _marks(percents: list[int]) -> str | None:
    """Draw one bar for each device, or for the mean of each few if there are too many."""
    levels = _LEVELS if sys.stdout.encoding.lower() == "utf-8" else _ASCII_LEVELS
    size = -(-len(percents) // _MOST_MARKS) or 1
    groups = (percents[start : start + size] for start in range(0, len(percents), size))
    return "".join(levels[max(0, min(7, sum(g) * 8 // (100 * len(g))))] for g in groups) or None


def _node_row(view: dict[str, Any]) -> list[object]:
    return [
        view["name"],
        view["state"],
        f"{view['booked']['cpus']}/{view['cpus']}",
        _marks(list(view["core_percent"].values())),
        f"{view['booked']['gpus']}/{view['gpus']}",
        _marks([device["percent"] or 0 for device in view["devices"]]),
        f"{wording.size(view['mem_used_mib'])}/{wording.size(view['mem_mib'])}",
    ]


@contextmanager
def _whole_terminal() -> Iterator[int]:
    """Use the alternate screen. Yields a descriptor that is readable after a resize."""
    before, (resized, sink) = termios.tcgetattr(0), os.pipe()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGWINCH, lambda *_: os.write(sink, b"."))
    try:
        tty.setcbreak(0)
        print("\x1b[?1049h\x1b[?25l", end="")
        yield resized
    finally:
        print("\x1b[?25h\x1b[?1049l", end="", flush=True)
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _cut(line: str, width: int) -> str:
    for length, character in enumerate(line):
        if (width := width - 1 - (unicodedata.east_asian_width(character) in "WF")) < 0:
            return line[:length]
    return line


def _watch(screen: _Screen, interval: float, resized: int) -> None:
    read_at = time.monotonic() + interval
    while True:
        width, height = shutil.get_terminal_size()
        lines = [coloured(_cut(line, width - 1)) for line in screen.lines(height - 1)[: height - 1]]
        keys = f"\x1b[J\x1b[{height};1H{_cut(_KEYS, width - 1)}"
        print("\x1b[H" + "".join(f"{line}\x1b[K\n" for line in lines) + keys, end="", flush=True)
        for source in select.select([0, resized], [], [], max(0, read_at - time.monotonic()))[0]:
            if (key := os.read(source, 16)) in (b"q", b"Q", b"\x1b", b""):
                return
            screen.mine ^= key == b"m"
            screen.skipped = max(0, screen.skipped + _SCROLL.get(key, 0))
        if time.monotonic() >= read_at:
            try:
                screen.read()
                screen.problem = ""
            except Refused:
                raise
            except Unreachable as error:
                screen.problem = str(error)
            read_at = time.monotonic() + interval

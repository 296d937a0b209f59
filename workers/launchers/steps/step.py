"""A running step: starting its tasks, passing on signals, and judging their ends."""

import math
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import groupby
from typing import Protocol

from mlsched.attach import channel, stdio
from mlsched.model.values import whole
from mlsched.slurm import hostlist, values
from mlsched.slurm.options import Options

from ...supervisor.signals import STEP_PIPE
from .allocation import Job
from .process import Process
from .streams import Input, Output
from .tasks import Task

_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGQUIT, signal.SIGALRM)
_ENDING = (signal.SIGTERM, signal.SIGHUP)
_KILL_AFTER_SECONDS = 5.0


class _Running(Protocol):
    def post(self, kind: bytes, data: bytes = b"") -> None: ...


def say(message: str) -> None:
    with suppress(OSError):
        stdio.write_all(sys.stderr.fileno(), os.fsencode(f"srun: {message}\n"))


class Step:
    def __init__(self, options: Options, job: Job, tasks: Sequence[Task], control: str) -> None:
        self._job, self._tasks, self._control = job, tasks, control
        self._has_terminal = "pty" in options
        self._ends_on_failure = options.text("kill-on-bad-exit", "0") != "0"
        self._wait_seconds = options.get("wait", whole(0, 10**9)) or math.inf
        self._end_at = time.monotonic() + (options.get("time", values.seconds) or math.inf)
        self._kill_at = math.inf
        self._input, self._output = (
            Input(options, tasks),
            Output(options, tasks, control, job.append),
        )
        self._running: dict[int, _Running] = {}
        self._statuses: dict[int, int] = {}
        #: The tasks that were ended on another's account.
        self._blameless: set[int] = set()
        #: A task's rank and status, or None and a signal for `srun`.
        self._news: queue.SimpleQueue[tuple[int | None, int]] = queue.SimpleQueue()

    def run(self) -> int:
        for number in (*_FORWARDED, *_ENDING, signal.SIGWINCH):
            signal.signal(number, lambda number, _: self._news.put((None, number)))
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        os.mkfifo(pipe := f"{self._control}/{STEP_PIPE}{os.getpid()}", 0o600)
        try:
            signals = os.open(pipe, os.O_RDWR)
            with stdio.raw_terminal() if self._has_terminal else nullcontext():
                self._start()
                threading.Thread(target=self._pass_signals, args=(signals,), daemon=True).start()
                self._watch()
        finally:
            with suppress(OSError):
                os.unlink(pipe)
        return self._verdict()

    def _start(self) -> None:
        for rank, worker, order in self._tasks:
            if self._has_terminal and not rank:
                order = order._replace(terminal=stdio.terminal_size())
            if worker:
                from . import remote  # slow to import

                self._running[rank] = remote.start(
                    self._job, worker, order, partial(self._hear, rank)
                )
            else:
                self._running[rank] = Process(order, partial(self._hear, rank))
        self._input.start(lambda rank, kind, data: self._running[rank].post(kind, data))

    def _hear(self, rank: int, kind: bytes, data: bytes) -> None:
        if kind == channel.TAKEN:
            self._input.note(rank, has_ended=False)
        elif kind == channel.EXIT:
            self._output.finish(rank)
            self._input.note(rank, has_ended=True)
            self._news.put((rank, int(data)))
        else:
            self._output.write(rank, kind, data)
            if self._output.is_broken:
                self._news.put((None, signal.SIGPIPE))

    def _pass_signals(self, pipe: int) -> None:
        while True:
            self._signal(os.read(pipe, 1)[0])

    def _signal(self, number: int) -> None:
        for rank, task in self._running.items():
            if rank not in self._statuses:
                task.post(channel.SIGNAL, b"%d" % number)

    def _end(self) -> None:
        """If the whole job is ending, its tasks have that grace to save in."""
        self._end_at = math.inf
        self._signal(signal.SIGTERM)
        if not os.path.exists(f"{self._control}/stop"):
            self._kill_at = min(self._kill_at, time.monotonic() + _KILL_AFTER_SECONDS)

    def _watch(self) -> None:
        while len(self._statuses) < len(self._tasks):
            # Python runs a handler only once the main thread wakes, so it wakes now and then.
            seconds = min(0.25, self._end_at - time.monotonic(), self._kill_at - time.monotonic())
            with suppress(queue.Empty):
                self._take(*self._news.get(timeout=max(0.0, seconds)))
            if time.monotonic() >= self._end_at:
                self._end()
            if time.monotonic() >= self._kill_at:
                self._kill_at = math.inf
                self._signal(signal.SIGKILL)

    def _take(self, rank: int | None, number: int) -> None:
        if rank is not None:
            self._statuses[rank] = number
            self._end_at = min(self._end_at, time.monotonic() + self._wait_seconds)
            if number and self._ends_on_failure and not self._blameless:
                self._blameless = self._running.keys() - self._statuses.keys()
                self._end()
        elif number == signal.SIGWINCH:
            self._running[0].post(channel.SIZE, stdio.terminal_size().encode())
        elif number in _ENDING:
            self._end()
        else:
            self._signal(number)

    def _verdict(self) -> int:
        """Name the tasks that failed, and return the highest status."""
        ends = sorted((t.worker, self._statuses[t.rank], t.rank) for t in self._tasks)
        for (worker, status), same in groupby(ends, lambda end: end[:2]):
            if status and status != -signal.SIGPIPE:
                ranks = [rank for *_, rank in same]
                tasks = f"task{'s' * (len(ranks) > 1)} {hostlist.ranges(ranks)}"
                cause = (
                    f"Exited with exit code {status}" if status > 0 else signal.strsignal(-status)
                )
                say(f"error: {self._job.workers[worker].node}: {tasks}: {cause}")
        own = (status for rank, status in self._statuses.items() if rank not in self._blameless)
        return max(status if status >= 0 else 128 - status for status in own)

"""The life of a daemon process: its threads, its signals and its first contact with Redis."""

import ctypes
import hashlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import structlog

from mlsched.errors import MlschedError, Refused, Unreachable
from mlsched.store.connection import Connection, FormatMismatch, connect

log = structlog.get_logger()

_PR_SET_DUMPABLE = 4
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def machine_id() -> str:
    """The same for all processes and containers under one running kernel."""
    return hashlib.sha256(Path("/proc/sys/kernel/random/boot_id").read_bytes()).hexdigest()[:16]


def hide_memory() -> None:
    """Keep this process's environment and memory from other processes of its own account."""
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def await_store(url: str, *, older_too: bool = False) -> Connection:
    """Wait for Redis, which may be starting alongside. Wrong credentials fail at once."""
    began = time.monotonic()
    complain_at = began + 2
    while True:
        try:
            return connect(url, older_too=older_too)
        except Refused:
            raise
        except FormatMismatch as error:
            # A scheduler that starts alongside upgrades older data at once.
            if not error.older or time.monotonic() > began + 10:
                raise
        except Unreachable as error:
            if time.monotonic() > complain_at:
                log.warning("waiting for Redis", error=str(error))
                complain_at += 30
        time.sleep(0.05)


class Daemon:
    """Runs threads until a signal arrives or one of them ends."""

    def __init__(self, health_file: Path | None) -> None:
        self._health_file = health_file
        #: Exit statuses. None asks the process to re-execute itself.
        self._ends: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def spawn(self, name: str, function: Callable[[], object]) -> None:
        def run() -> None:
            try:
                function()
            except Exception:
                log.exception("thread failed", thread=name)
            finally:
                self._ends.put(1)

        threading.Thread(target=run, name=name, daemon=True).start()

    def start_afresh(self) -> None:
        self._ends.put(None)

    def show_health(self) -> None:
        if self._health_file:
            with suppress(OSError):
                self._health_file.touch()

    def _await_end(self) -> int | None:
        # The kernel may give a signal to another thread. Its handler runs only once this one wakes.
        while True:
            with suppress(queue.Empty):
                return self._ends.get(timeout=1)

    def run_until_stopped(self, farewell: Callable[[], None]) -> NoReturn:
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: self._ends.put(0))
        status = self._await_end()
        leaving = threading.Thread(target=_quietly, args=(farewell,), daemon=True)
        leaving.start()
        leaving.join(timeout=3)
        # A request to stop must not be lost in the re-execution, whenever it comes.
        for number in _STOP_SIGNALS if status is None else ():
            signal.signal(number, signal.SIG_DFL)
        while status is None and not self._ends.empty():
            status = 0 if self._ends.get() == 0 else None
        log.info("stopped" if status is not None else "starting afresh")
        if status is None:
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
        # Celery's threads have nothing to save, and would hold up an orderly exit.
        os._exit(status)


def _quietly(function: Callable[[], None]) -> None:
    with suppress(MlschedError):
        function()

"""The processes that play episodes. They import this module, so it must not import torch."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from mlsched.errors import MlschedError

_MOST_PROCESSES = 8

T = TypeVar("T")


class RolloutWorkers:
    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._pool = ProcessPoolExecutor(
            min(_MOST_PROCESSES, cores), multiprocessing.get_context("spawn"), _follow_parent
        )

    def map(self, run: Callable[..., T], *arguments: Iterable[object]) -> list[T]:
        try:
            return list(self._pool.map(run, *arguments))
        except BrokenProcessPool:
            raise MlschedError(
                "a process that plays episodes was killed, perhaps for memory; --resume goes on"
            ) from None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, however it ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

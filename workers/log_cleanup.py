"""Keeping a node's logs within their bound, by removing those of the oldest finished tasks."""

import os
import shutil
import time
from contextlib import suppress

from .disk import NodeDisk

_EVERY_SECONDS = 10.0
#: Each task counts as at least this much, which bounds their number too.
_LEAST_BYTES = 100 * 1024


class LogCleanup:
    def __init__(self, disk: NodeDisk, limit_mib: int) -> None:
        self._disk, self._limit_bytes = disk, limit_mib << 20
        #: The time and size of each finished task.
        self._known: dict[str, tuple[float, int]] = {}
        self._seen: tuple[int, set[str]] | None = None

    def run(self) -> None:
        while True:
            with suppress(OSError):
                self._disk.measure_storage()
            with suppress(OSError):
                self.remove_oldest()
            time.sleep(_EVERY_SECONDS)

    def remove_oldest(self) -> None:
        # A task's lock is made before its folder. So a folder listed before the locks is complete.
        changed_at = self._disk.tasks.stat().st_mtime_ns
        if self._seen == (changed_at, self._disk.unconfirmed_tasks()):
            return
        present = set(os.listdir(self._disk.tasks))
        self._seen = (changed_at, self._disk.unconfirmed_tasks())
        self._known = {
            key: self._known.get(key) or self._measure(key) for key in present - self._seen[1]
        }
        excess = sum(size for _, size in self._known.values()) - self._limit_bytes
        for key in sorted(self._known, key=self._known.__getitem__) if excess > 0 else ():
            with suppress(RecursionError):  # a job can nest folders beyond reason
                shutil.rmtree(self._disk.tasks / key, ignore_errors=True)
            if (excess := excess - self._known.pop(key)[1]) <= 0:
                return

    def _measure(self, key: str) -> tuple[float, int]:
        with os.scandir(self._disk.tasks / key) as entries:
            files = [entry.stat(follow_symlinks=False) for entry in entries]
        newest = max((file.st_mtime for file in files), default=0.0)
        return newest, max(_LEAST_BYTES, sum(file.st_size for file in files))

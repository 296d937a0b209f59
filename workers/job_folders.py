"""Measuring and deleting the folders that finished jobs have left, for `mlsched clean`."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from threading import Thread

from mlsched.errors import MlschedError
from mlsched.model.node import Folder
from mlsched.store import job_folders
from mlsched.store.node import NodeStore

from .disk import NodeDisk


def _measure(path: Path) -> Folder:
    found = Folder(path.name, str(path), 0, path.lstat().st_mtime)
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                found.size_bytes += 512 * status.st_blocks
                found.changed_at = max(found.changed_at, status.st_mtime)
    return found


class JobFolders:
    def __init__(self, disk: NodeDisk, store: NodeStore) -> None:
        self._disk, self._store = disk, store
        self._worker = ThreadPoolExecutor(1)

    def handle(self, user: str, token: str, delete: list[str] | None) -> None:
        """Answer in a new thread, since the work could block a Celery thread for minutes."""
        Thread(target=self._answer, args=(user, token, delete), daemon=True).start()

    def _answer(self, user: str, token: str, delete: list[str] | None) -> None:
        work = self._worker.submit(self._scan, user, None if delete is None else set(delete))
        with suppress(MlschedError):
            while not wait([work], job_folders.SILENCE_SECONDS / 10).done:
                job_folders.answer(self._store, user, token, [], is_last=False)
            job_folders.answer(self._store, user, token, work.result(), is_last=True)

    def _scan(self, user: str, delete: set[str] | None) -> list[Folder]:
        own, found = re.compile(rf"{re.escape(user)}-\d+(\.\d+)?"), []
        for path in (each for root in self._disk.job_roots for each in root.glob(f"{user}-*")):
            if not (own.fullmatch(path.name) and (delete is None or path.name in delete)):
                continue
            with suppress(FileNotFoundError):
                found.append(folder := _measure(path))
                try:
                    if delete is not None:
                        shutil.rmtree(path)  # which follows no link
                except (OSError, RecursionError) as error:
                    folder.error = str(error)
        return found

"""A node's folders.

    nodes/NAME/                 its lock, and the pipe and the socket on which supervisors reach it
    nodes/NAME/CLUSTER/locks/   one file for each task whose end the scheduler has yet to confirm
    nodes/NAME/CLUSTER/tasks/   one folder for each task: its log, metrics and result
    STORAGE/CLUSTER/JOB/        the job's checkpoints and snapshot
    SPOOL/CLUSTER/              what a job of another account must reach, since the home is private

Each path has the cluster's id, so that a new cluster never takes an old one's job for its own.
"""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlsched.errors import BadInput
from mlsched.local.home import Home, sync_folder
from mlsched.local.locks import is_locked, try_lock
from mlsched.model import ids, wording
from mlsched.model.assignment import Assignment
from mlsched.model.settings import Settings

from . import job_library
from .reconciler import OnDisk
from .supervisor.folder import TaskFolder

#: With less than this free, a task's result might not fit.
MIN_FREE_MIB = 16


class Places(NamedTuple):
    job_folder: Path
    control_dir: str
    #: The folder that goes on the job's PYTHONPATH.
    library: Path


class NodeDisk:
    def __init__(self, home: Home, name: str, cluster: str, settings: Settings) -> None:
        folder = home.node_folder(name)
        self.cluster = cluster
        self.wake_pipe, self.job_socket = str(folder / "wake"), str(folder / "jobs")
        self.tasks = folder / cluster / "tasks"
        self._locks = folder / cluster / "locks"
        self._storage = home.storage(settings) / cluster
        self._spool = home.path / settings.spool / cluster
        self.storage_free_mib: int | None = None
        self.job_roots = (self._storage, self._spool)
        self._has_shared_storage = settings.storage is not None
        try:
            for path in (self._locks, self.tasks, self._storage):
                path.mkdir(parents=True, exist_ok=True)
            self._own_lock = try_lock(folder / "lock")
            if self._own_lock is None:
                raise BadInput(f"a node named {name} already runs here; choose another --name")
            self.storage_id = identity(self._storage / ".storage-id", 0o644)[:12]
            self._library = job_library.install(folder / "python")
        except OSError as error:
            raise BadInput(f"cannot use {error.filename or folder}: {error.strerror}") from None

    def task_folder(self, key: str) -> TaskFolder:
        return TaskFolder(str(self.tasks / key))

    def places(self, assignment: Assignment, for_another_account: bool) -> Places:
        job = assignment.spec.folder_of(ids.split_task_key(key := assignment.key)[0])
        if not for_another_account:
            return Places(self._storage / job, f"{self.tasks / key}/control", self._library)
        storage = self._storage if self._has_shared_storage else self._spool
        control = self._spool / ".control"
        control.mkdir(parents=True, exist_ok=True)
        if self._spool.parent.stat().st_uid != 0:
            raise PermissionError(f"the spool {self._spool.parent} must belong to root")
        library = job_library.install(self._spool / ".python")
        for path in (self._spool.parent, self._spool, control, library, storage):
            path.chmod(path.stat().st_mode & 0o7777 | 0o055)  # whatever root's umask is
        return Places(storage / job, str(control / key), library)

    def measure_storage(self) -> None:
        """Note the free space. This can hang with the file system, so readings do not call it."""
        self.storage_free_mib = shutil.disk_usage(self._storage).free >> 20

    def shortage(self) -> str | None:
        try:
            free_mib = shutil.disk_usage(self.tasks).free >> 20
        except OSError as error:
            return f"cannot use {self.tasks}: {error.strerror}"
        return (
            f"its disk is full ({wording.size(free_mib)} free)" if free_mib < MIN_FREE_MIB else None
        )

    def lock_task(self, key: str) -> int | None:
        """Take the task's lock and return its descriptor. None if a supervisor holds it."""
        return try_lock(self._locks / key)

    def is_supervised(self, key: str) -> bool:
        return is_locked(self._locks / key)

    def find(self, key: str) -> OnDisk:
        if self.is_supervised(key):
            return OnDisk.SUPERVISED
        is_claimed = os.path.exists(self.task_folder(key).claimed)
        return OnDisk.UNSUPERVISED if is_claimed else OnDisk.NOTHING

    def unconfirmed_tasks(self) -> set[str]:
        try:
            return set(os.listdir(self._locks))
        except OSError:
            return set()

    def confirm(self, key: str) -> None:
        with suppress(OSError):
            (self._locks / key).unlink()


def identity(path: Path, mode: int = 0o600) -> str:
    """Return the random id stored at `path`. The first caller creates it."""
    if not path.exists():
        draft = path.with_name(f".{uuid.uuid4().hex}")
        try:
            draft.touch(mode)
            with draft.open("w") as file:
                print(uuid.uuid4().hex, end="", file=file, flush=True)
                os.fsync(file.fileno())  # a power cut would leave it empty, and the node a stranger
            try:
                os.link(draft, path)
            except FileExistsError:
                pass
            except OSError:  # a file system without hard links
                draft.replace(path)
            sync_folder(path.parent)
        finally:
            draft.unlink(missing_ok=True)
    return path.read_text()

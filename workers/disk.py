"""A node's folders.

    nodes/NAME/                 lock, identity, the pipe on which supervisors wake the node
    nodes/NAME/CLUSTER/locks/   one file for each task whose end the scheduler has yet to confirm
    nodes/NAME/CLUSTER/tasks/   one folder for each task: its log, metrics and result
    STORAGE/CLUSTER/JOB/        the job's checkpoints and snapshot

Each path has the cluster's id, so that a new cluster never takes an old one's job for its own.
"""

import os
import uuid
from importlib import resources
from pathlib import Path

from mlsched.errors import BadInput
from mlsched.local.locks import is_locked, try_lock

from .supervisor.folder import TaskFolder


def _identity(path: Path) -> str:
    """A random name that the first to ask gives a folder, and that everyone after reads."""
    if not path.exists():
        draft = path.with_name(f".{uuid.uuid4().hex}")
        draft.write_text(uuid.uuid4().hex[:12])
        try:
            os.link(draft, path)
        except FileExistsError:
            pass
        except OSError:  # a file system without hard links
            draft.replace(path)
        draft.unlink(missing_ok=True)
    return path.read_text()


class NodeDisk:
    def __init__(self, folder: Path, storage: Path, cluster: str) -> None:
        self.cluster = cluster
        self.wake_pipe = str(folder / "wake")
        self._locks = folder / cluster / "locks"
        self._tasks = folder / cluster / "tasks"
        self._storage = storage / cluster
        try:
            for path in (self._locks, self._tasks, self._storage):
                path.mkdir(parents=True, exist_ok=True)
            self._own_lock = try_lock(folder / "lock")
            if self._own_lock is None:
                raise BadInput(
                    f"a node named {folder.name} already runs here; choose another --name"
                )
            self.identity = _identity(folder / "identity")
            self.storage_id = _identity(self._storage / ".storage-id")
            self.standin = self._install_standin(folder / "python")
        except OSError as error:
            raise BadInput(f"cannot use {error.filename}: {error.strerror}") from None

    @staticmethod
    def _install_standin(folder: Path) -> Path:
        folder.mkdir(exist_ok=True)
        for source, name in (
            ("standin.py", "mlsched.py"),
            ("reporting.py", "_mlsched_reporting.py"),
        ):
            draft = folder / f"{name}.new"
            draft.write_bytes(resources.files("mlsched.runtime").joinpath(source).read_bytes())
            draft.replace(folder / name)
        return folder

    def task_folder(self, key: str) -> TaskFolder:
        return TaskFolder(str(self._tasks / key))

    def job_folder(self, job: str) -> Path:
        return self._storage / job

    def lock_task(self, key: str) -> int | None:
        """None while the task's supervisor lives."""
        return try_lock(self._locks / key)

    def is_supervised(self, key: str) -> bool:
        return is_locked(self._locks / key)

    def unconfirmed_tasks(self) -> list[str]:
        return os.listdir(self._locks)

    def confirm(self, key: str) -> None:
        (self._locks / key).unlink(missing_ok=True)

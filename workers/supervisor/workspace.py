"""A job's own folders: its checkpoints, and its snapshot if it has one."""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress

from .account import Account, acting_as
from .launch import Launch, LaunchFailed, NodeFault


def set_aside(folder: str) -> None:
    """Rename a folder that an earlier job with the same id left, as after a restore."""
    with suppress(FileNotFoundError):
        os.rename(folder, f"{folder}.before-{time.time_ns()}")


class Workspace:
    def __init__(self, launch: Launch, archive: str) -> None:
        self._launch, self._archive = launch, archive
        self._account = Account(*launch.account) if launch.account else None
        self._folder = os.path.dirname(launch.checkpoint_dir)
        self._clear_snapshot: Callable[[], None] = lambda: None
        self._lock: int | None = None

    def prepare(self) -> None:
        launch = self._launch
        try:
            if launch.tree:
                from mlsched.local.snapshot_archive import SnapshotArchive

                snapshot = SnapshotArchive(
                    self._archive, launch.tree, int(launch.submitted_at) - 60
                )
                self._clear_snapshot = snapshot.clear
            with acting_as(self._account):
                os.makedirs(launch.checkpoint_dir, exist_ok=True)
                if launch.tree:
                    snapshot.unpack()
                    os.makedirs(launch.workdir, exist_ok=True)
        except (ValueError, FileExistsError, NotADirectoryError) as error:
            raise LaunchFailed(f"cannot prepare the job's folders: {error}") from None
        except OSError as error:
            # An earlier attempt may have locked the job out, which is not the node's doing.
            its_own = isinstance(error, PermissionError) and launch.attempt > 1
            raise (LaunchFailed if its_own else NodeFault)(
                f"cannot prepare a job's folders: {error}"
            ) from None

    def enter(self) -> None:
        """Make the job's folder, and change nothing in it."""
        try:
            if self._launch.attempt == 1 and not (self._launch.has_peers or self._launch.resumes):
                set_aside(self._folder)
            while not self._enter_folder():
                pass
            if self._account:
                os.chown(self._folder, self._account.uid, self._account.gid, follow_symlinks=False)
        except OSError as error:
            raise NodeFault(f"cannot make a job's folder: {error}") from None

    def _enter_folder(self) -> bool:
        """Create the folder, and share a lock on it with peers. False if one just removed it."""
        os.makedirs(self._folder, 0o700 if os.geteuid() == 0 else 0o777, exist_ok=True)
        if not self._launch.has_peers:
            return True
        try:
            self._lock = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            return False
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        return os.fstat(self._lock).st_nlink > 0

    def _is_last(self) -> bool:
        if self._lock is None:
            return not self._launch.has_peers
        try:
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def tidy(self) -> bool:
        """Remove what the job left empty or unchanged. Returns whether any output remains."""
        if not self._is_last():
            with suppress(OSError), acting_as(self._account):
                return bool(os.listdir(self._launch.checkpoint_dir))
            return False
        with acting_as(self._account):
            self._clear_snapshot()
            with suppress(OSError):
                os.rmdir(self._launch.checkpoint_dir)
        with suppress(OSError):
            os.rmdir(self._folder)
        with suppress(OSError), acting_as(self._account):
            if self._launch.tree and os.listdir(self._folder) == ["work"]:
                from mlsched.local.snapshot_archive import DIFF_FILE

                return os.listdir(self._launch.tree) != [DIFF_FILE]
        return os.path.isdir(self._folder)

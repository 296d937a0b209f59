"""A job's own folders: its checkpoints, and its snapshot if it has one."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from .account import Account, acting_as
from .launch import Launch, LaunchFailed, NodeFault


class Workspace:
    def __init__(self, launch: Launch, archive: str) -> None:
        self._launch, self._archive = launch, archive
        self._account = Account(*launch.account) if launch.account else None
        self._folder = os.path.dirname(launch.checkpoint_dir)
        self._clear_snapshot: Callable[[], None] = lambda: None

    def prepare(self) -> None:
        launch = self._launch
        try:
            self._make_folder()
            if launch.tree:
                from .snapshot import Snapshot

                snapshot = Snapshot(self._archive, launch.tree, int(launch.submitted_at) - 60)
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

    def _make_folder(self) -> None:
        try:
            if self._launch.attempt == 1 and os.path.lexists(self._folder):
                # It is another job's, which had this id before a restore.
                os.rename(self._folder, f"{self._folder}.before-{int(time.time())}")
            os.makedirs(self._folder, 0o700 if os.geteuid() == 0 else 0o777, exist_ok=True)
            if self._account:
                os.chown(self._folder, self._account.uid, self._account.gid, follow_symlinks=False)
        except OSError as error:
            raise NodeFault(f"cannot make a job's folder: {error}") from None

    def tidy(self) -> bool:
        """Remove what the job left empty or untouched. Say whether anything of its own stays."""
        with acting_as(self._account):
            self._clear_snapshot()
            with suppress(OSError):
                os.rmdir(self._launch.checkpoint_dir)
        with suppress(OSError):
            os.rmdir(self._folder)
        return os.path.isdir(self._folder)

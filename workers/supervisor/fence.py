"""Keeping an attempt that was given up from writing beside the one that has replaced it.

The two may share nothing but the job's files. So the new one leaves a marker file there, and waits.
The old one checks for its marker every second, and is paused while it cannot check.
"""

import ctypes
import errno
import fcntl
import os
import signal
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from . import process_tree
from .account import Account, acting_as
from .launch import Launch, NodeFault

#: The time between checks, without an answer until the job is paused, and from marker to start.
LOOK_SECONDS, BLIND_SECONDS, WAIT_SECONDS = 1.0, 5.0, 8.0
#: Errors that prove that the folder holds no marker for this job, unlike an I/O error.
_ANSWERS = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)
_LOCK = struct.Struct("hhqqi4x")
_libc = ctypes.CDLL(None)


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _has(folder: str, name: str) -> bool:
    """Whether the file exists. Opening the folder first makes NFS bypass its cache."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.stat(name, dir_fd=descriptor, follow_symlinks=False)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in _ANSWERS:
            return False
        raise
    return True


class Fence:
    def __init__(self, launch: Launch, key: str) -> None:
        self._launch = launch
        self._account = Account(*launch.account) if launch.account else None
        self._job, placement, _ = key.rsplit(".", 2)
        self._placement = int(placement)
        self._folder = os.path.dirname(launch.checkpoint_dir)
        self._storage = os.path.dirname(self._folder)
        #: Locks on the job's folder. The job inherits them, so they outlast a killed supervisor.
        self.locks: tuple[int, ...] = ()
        self._looked_at = _now()
        self._looker: threading.Thread | None = None
        self._frozen: list[int] = []
        self.is_replaced = False

    def _mark(self, placement: int) -> str:
        return f".mlsched-stop-{self._job}.{placement}-{self._launch.submitted_at:.0f}"

    def enter(self, is_called_off: Callable[[float], bool]) -> bool:
        """Wait until no earlier attempt can write. False if this one is not to start."""
        if not self._launch.may_restart:
            return True
        with suppress(OSError):  # not every file system has locks
            self.locks = (os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY),)
            self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, self._placement, 1)
        self._leave_marks()
        start_at = _now() + WAIT_SECONDS * bool(self._launch.replaces)
        while True:
            self._look()
            if self.is_replaced or (_now() >= start_at and not self._earlier_one_lives()):
                return not self.is_replaced
            if is_called_off(0.2):
                return False

    def _leave_marks(self) -> None:
        def touch(path: str) -> None:
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o644))

        for placement, shares_storage in self._launch.replaces:
            try:
                touch(f"{self._storage}/{self._mark(placement)}")
            except OSError as error:
                raise NodeFault(f"cannot write to {self._storage}: {error.strerror}") from None
            if not (shares_storage or self._launch.tree):
                with suppress(OSError), acting_as(self._account):
                    touch(f"{self._launch.workdir}/{self._mark(placement)}")

    def _lock(self, command: int, kind: int, start: int, length: int) -> int:
        request = _LOCK.pack(kind, os.SEEK_SET, start, length, 0)
        return int(_LOCK.unpack(fcntl.fcntl(self.locks[0], command, request))[0])

    def _earlier_one_lives(self) -> bool:
        """Whether an earlier attempt still runs here. Its supervisor may not see the marker."""
        with suppress(OSError, IndexError):
            return self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, 0, self._placement) != fcntl.F_UNLCK
        return False

    def _look(self) -> None:
        began, mark, account = _now(), self._mark(self._placement), self._account
        with suppress(OSError):
            found = _has(self._storage, mark)
            # NFS may give root no rights. Unlike `acting_as`, this is for one thread alone.
            before = account and _libc.setfsuid(account.uid)
            try:
                self.is_replaced = found or _has(self._launch.workdir, mark)
            finally:
                if account:
                    _libc.setfsuid(before)
            self._looked_at = began

    @property
    def has_paused(self) -> bool:
        return bool(self._frozen)

    @property
    def is_looking(self) -> bool:
        return bool(self._looker and self._looker.is_alive())

    def watch(self) -> None:
        """Check for the marker in a thread, as that may hang. Call this at least each second."""
        if not self._launch.may_restart or self.is_replaced:
            return
        if _now() - self._looked_at > LOOK_SECONDS / 2 and not self.is_looking:
            self._looker = threading.Thread(target=self._look, daemon=True)
            self._looker.start()
            self._looker.join(0.05)
        if _now() - self._looked_at > BLIND_SECONDS:
            process_tree.send(pids := process_tree.descendants(os.getpid()), signal.SIGSTOP)
            self._frozen = pids
        elif self._frozen and not self.is_replaced:
            process_tree.send(process_tree.descendants(os.getpid()), signal.SIGCONT)
            self._frozen = []

    def leave(self) -> None:
        for descriptor in self.locks:
            os.close(descriptor)

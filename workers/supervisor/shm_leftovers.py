"""Removing what a task leaves in /dev/shm, on a node that cannot give it a private one."""

import os
from collections.abc import Iterable
from contextlib import suppress

from .folder import read_bytes

SHM = "/dev/shm"


def _files() -> dict[int, str]:
    """By inode, since a semaphore is mapped under another name than it keeps."""
    with suppress(OSError), os.scandir(SHM) as entries:
        return {each.inode(): each.path for each in entries if each.is_file(follow_symlinks=False)}
    return {}


def _in_use(pids: Iterable[int], for_writing: bool) -> set[int]:
    """The inodes in /dev/shm that these processes have mapped or open."""
    inodes = set()
    for pid in pids:
        with suppress(OSError):
            for line in read_bytes(f"/proc/{pid}/maps").splitlines():
                if f" {SHM}/".encode() in line and (b" rw-s " in line or not for_writing):
                    inodes.add(int(line.split()[4]))
            for name in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    link = f"/proc/{pid}/fd/{name}"
                    counts = os.lstat(link).st_mode & 0o200 or not for_writing
                    if counts and os.readlink(link).startswith(f"{SHM}/"):
                        inodes.add(os.stat(link).st_ino)
    return inodes


class Leftovers:
    """The task's files are those that appeared after its start, and that it was seen writing."""

    def __init__(self) -> None:
        self._older = _files().keys()
        self._own: set[int] = set()

    def note(self, pids: list[int]) -> None:
        if new := _files().keys() - self._older - self._own:
            self._own |= new & _in_use(pids, for_writing=True)

    def remove(self) -> None:
        if self._own and (left := {n: path for n, path in _files().items() if n in self._own}):
            everyone = map(int, filter(str.isdigit, os.listdir("/proc")))
            for inode in left.keys() - _in_use(everyone, for_writing=False):
                with suppress(OSError):
                    os.unlink(left[inode])

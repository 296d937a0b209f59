"""Unpacking a submitter's working tree, and clearing it from around the job's outputs.

Supervisors use it, so it needs only the standard library.
"""

import os
import shutil
import stat
import zipfile
from contextlib import suppress
from typing import BinaryIO

#: How the tree differs from its commit. It is kept, as a record of what made the outputs.
DIFF_FILE = "mlsched-snapshot.diff"


class SnapshotArchive:
    """A snapshot's zip file. Unpacked files get one mtime, by which edits are detected."""

    def __init__(self, archive: str | BinaryIO, target: str, stamp: int) -> None:
        """This and `unpack` raise ValueError if the archive is damaged."""
        self._target, self._stamp = target, stamp
        try:
            self._bundle = zipfile.ZipFile(archive)
        except zipfile.BadZipFile as error:
            raise ValueError(f"the snapshot is damaged: {error}") from None

    def unpack(self) -> None:
        """Extract the files, but keep any that an earlier attempt changed or made."""
        os.makedirs(self._target, exist_ok=True)
        root = os.path.realpath(self._target)
        try:
            with suppress(FileNotFoundError):  # the diff of a job that this one resumes
                if os.lstat(diff := os.path.join(root, DIFF_FILE)).st_mtime != self._stamp:
                    os.unlink(diff)
            # Links go last, so that no file is written through one.
            for member in sorted(self._bundle.infolist(), key=_is_link):
                self._extract(member, root)
        except (
            zipfile.BadZipFile,
            NotADirectoryError,
            FileExistsError,
            IsADirectoryError,
        ) as error:
            raise ValueError(f"the snapshot cannot be unpacked: {error}") from None

    def _extract(self, member: zipfile.ZipInfo, root: str) -> None:
        path = os.path.join(root, member.filename)
        folder = os.path.realpath(os.path.dirname(path))
        if os.path.lexists(path) and ".." not in member.filename.split("/"):
            return
        if os.path.commonpath([root, folder]) != root:
            raise ValueError(f"the snapshot's file {member.filename!r} lies outside it")
        os.makedirs(folder, exist_ok=True)
        if _is_link(member):
            with suppress(FileExistsError):  # a peer may be unpacking too
                os.symlink(self._bundle.read(member), path)
        else:
            draft = os.path.join(folder, f".mlsched-unpacking-{os.urandom(4).hex()}")
            with self._bundle.open(member) as source, open(draft, "wb") as file:
                shutil.copyfileobj(source, file)
            os.chmod(draft, member.external_attr >> 16 & 0o777)
            os.rename(draft, path)
        os.utime(path, (self._stamp, self._stamp), follow_symlinks=False)

    def clear(self) -> None:
        """Delete the unchanged files, or a large sweep would leave many copies of its code."""
        root, folders = os.path.realpath(self._target), {""}
        for member in self._bundle.infolist():
            if member.filename == DIFF_FILE:
                continue
            path = os.path.join(root, member.filename)
            if os.path.realpath(os.path.dirname(path)) != os.path.dirname(
                path
            ) or not path.startswith(root):
                continue
            with suppress(OSError):
                status = os.lstat(path)
                if (status.st_mtime, status.st_size) == (self._stamp, member.file_size):
                    os.unlink(path)
            name = member.filename
            while name := os.path.dirname(name):
                folders.add(name)
        for name in sorted(folders, key=len, reverse=True):
            with suppress(OSError):
                os.rmdir(os.path.join(root, name))


def _is_link(member: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(member.external_attr >> 16)

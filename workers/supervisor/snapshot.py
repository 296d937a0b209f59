"""Unpacking a submitter's working tree."""

import os
import shutil
import stat
import zipfile


def unpack(archive: str, target: str) -> None:
    """The tree appears whole or not at all."""
    partial = target + ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    os.makedirs(partial)
    try:
        with zipfile.ZipFile(archive) as bundle:
            # Links go last, so that no file is written through one.
            for member in sorted(bundle.infolist(), key=_is_link):
                _extract(bundle, member, os.path.realpath(partial))
    except zipfile.BadZipFile as error:
        raise OSError(f"the snapshot is damaged: {error}") from None
    os.rename(partial, target)


def _is_link(member: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(member.external_attr >> 16)


def _extract(bundle: zipfile.ZipFile, member: zipfile.ZipInfo, root: str) -> None:
    path = os.path.join(root, member.filename)
    folder = os.path.realpath(os.path.dirname(path))
    if os.path.commonpath([root, folder]) != root:
        raise OSError(f"the snapshot's file {member.filename!r} lies outside it")
    os.makedirs(folder, exist_ok=True)
    if _is_link(member):
        os.symlink(bundle.read(member), path)
        return
    with bundle.open(member) as source, open(path, "xb") as file:
        shutil.copyfileobj(source, file)
    os.chmod(path, member.external_attr >> 16 & 0o777)

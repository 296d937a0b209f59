"""The checkpoints of a trainer: a folder for each step, whole or absent."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from pathlib import Path

from .reporting import CONTROL_VARIABLE

_NAME = re.compile(r"step-(\d+)")
_SIZES = "sizes.json"


def job_folder() -> Path | None:
    """Return the job's checkpoint folder, or None outside mlsched."""
    folder = os.environ.get("MLSCHED_CHECKPOINT_DIR")
    return Path(folder) if folder and os.environ.get(CONTROL_VARIABLE) else None


def newest_first(folder: Path) -> dict[int, Path]:
    found = {int(m[1]): path for path in folder.glob("step-*") if (m := _NAME.fullmatch(path.name))}
    return dict(sorted(found.items(), reverse=True))


def is_whole(path: Path) -> bool:
    try:
        sizes = json.loads((path / _SIZES).read_bytes())
        return all((path / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def newest(name: str) -> str | None:
    """The path of `name`, with `{step}` filled in, in the newest whole checkpoint.

    Every rank calls this, so it changes nothing. If all are damaged, a fresh start would hide that.
    """
    folder = job_folder()
    found = newest_first(folder) if folder else {}
    for step, path in found.items():
        if is_whole(path):
            return str(path / name.format(step=step))
        print(f"mlsched: passing over {path}, which is damaged", file=sys.stderr)
    if found:
        raise RuntimeError(f"no checkpoint in {folder} is whole; remove them to start afresh")
    return None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(draft: Path, step: int, keeps_previous: bool = True) -> None:
    files = (path for path in draft.rglob("*") if path.is_file())
    sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
    if not sizes:
        raise RuntimeError(f"the trainer wrote no checkpoint to {draft}")
    (draft / _SIZES).write_text(json.dumps(sizes))
    for path in (*draft.rglob("*"), draft):
        sync(path)
    others = newest_first(draft.parent)
    if step in others:
        shutil.rmtree(others.pop(step))
    draft.rename(draft.with_name(f"step-{step}"))
    sync(draft.parent)
    previous = next((path for at, path in others.items() if at < step and is_whole(path)), None)
    for path in others.values():
        if path != previous or not keeps_previous:
            shutil.rmtree(path, ignore_errors=True)

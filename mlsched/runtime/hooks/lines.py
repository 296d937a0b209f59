"""A `Line` is the series of checkpoints of one `fit`, which a later attempt can find again."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..reporting import CONTROL_VARIABLE
from ..step_folders import is_whole, newest_first
from .groups import Group
from .safety import say

ABOUT = "about.json"
_CHUNK_BYTES = 64 << 20
#: What differs between attempts of one command: a launcher's flag, and a time in a folder's name.
_INCIDENTAL = re.compile(r"--local.rank=\d+|(?<![\d.])\d[\d_:T-]{5,}")


class Saved(NamedTuple):
    path: Path
    step: int
    #: Whether the run had come to its end, so that nothing is left to train.
    is_finished: bool


def settings_of(values: Mapping[str, object]) -> list[tuple[str, float]]:
    """Return the numbers that a search might vary. Very large ones are taken to be times."""
    return sorted(
        (str(name), value)
        for name, value in values.items()
        if isinstance(value, (int, float)) and abs(value) < 1e9 and not str(name).startswith("_")
    )


def _claim(description: object) -> str:
    """Return a folder name for this `fit`, numbered since a job may repeat the same one."""
    text = repr((_INCIDENTAL.sub("", " ".join(sys.argv)).split(), description))
    kind = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            Path(os.environ[CONTROL_VARIABLE], f"fit-{kind}-{number}").touch(exist_ok=False)
            break
    return f"fit-{kind}-{number}"


def _identify(start: object) -> str | None:
    """Identify the checkpoint that the script resumes from, by its path and mtime."""
    if not start:
        return None
    with contextlib.suppress(OSError):
        return f"{os.path.realpath(str(start))} {os.stat(str(start)).st_mtime_ns}"
    return str(start)


class Line:
    #: Whether this process has taken up any work of an earlier attempt.
    has_resumed = False

    def __init__(self, job_folder: Path, group: Group, description: object, start: object) -> None:
        """`description` tells this run from others. `start` is what the script resumes from."""
        self._group = group
        own = (_claim(description), _identify(start)) if group.is_first else ("", None)
        name, self.start = group.share(own)
        self.folder = job_folder / name

    def latest(self, is_sharded: bool) -> Saved | None:
        """Return the checkpoint to resume from. None if the script has a newer one of its own."""
        group = self._group
        if not (found := group.share(self._newest() if group.is_first else None)):
            return None
        saved = Saved(self.folder / f"step-{found[0]}", *found)
        lacks = not is_whole(saved.path)
        if group.total([int(lacks)])[0]:
            if is_sharded:
                say("not resuming, as the nodes of a sharded checkpoint must share one `storage`")
                return None
            self._copy(saved.path, lacks)
        Line.has_resumed = True
        if group.is_first:
            done = "had finished at" if saved.is_finished else "resumes at"
            say(f"this training {done} step {saved.step}, from {saved.path}")
        return saved

    def _newest(self) -> tuple[int, bool] | None:
        for step, path in newest_first(self.folder).items():
            if not is_whole(path):
                say(f"passing over {path}, which is damaged")
                continue
            about = json.loads((path / ABOUT).read_bytes())
            return (step, about["is_finished"]) if self.start in (None, about["start"]) else None
        return None

    def _copy(self, path: Path, lacks: bool) -> None:
        """Copy a checkpoint from the first rank to ranks whose nodes have another `storage`."""
        group, draft = self._group, path.with_name(f".copy-{self._group.rank}")
        files = (each for each in path.rglob("*") if each.is_file())
        shutil.rmtree(draft, ignore_errors=True)
        for name in group.share([str(each.relative_to(path)) for each in files]):
            target = draft / name if lacks else Path(os.devnull)
            target.parent.mkdir(parents=True, exist_ok=True)
            source = path / name if group.is_first else Path(os.devnull)
            with source.open("rb") as reader, target.open("wb") as writer:
                while chunk := group.share(reader.read(_CHUNK_BYTES)):
                    writer.write(chunk)
        if lacks:
            with contextlib.suppress(OSError):  # another rank of this node may have been first
                draft.rename(path)
            for old in [draft, *newest_first(self.folder).values()]:
                if old != path:
                    shutil.rmtree(old, ignore_errors=True)
        group.total([0])

"""Telling the supervisor which files this process writes, so that it can tell the job's own
checkpoints from those of another job in the same folder."""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_MOST_PATHS = 10_000
_noted: set[str] = set()


def _note(path: Any) -> None:
    try:
        full = os.path.abspath(os.fsdecode(path))
        folder = os.environ["MLSCHED_CONTROL_DIR"]
        if full in _noted or len(_noted) >= _MOST_PATHS or full.startswith(folder):
            return
        _noted.add(full)
        with open(os.path.join(folder, "written"), "ab", buffering=0) as file:
            file.write(os.fsencode(full) + b"\0")
    except Exception:
        return


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            _note(arguments[0])
    elif event == "os.rename":
        _note(arguments[1])


def watch() -> None:
    sys.addaudithook(_audit)


def has_opened_more() -> bool:
    """Whether it is writing a file that was not open when the supervisor sent it a stop."""
    import json

    try:
        with open(os.path.join(os.environ["MLSCHED_CONTROL_DIR"], "open-files")) as file:
            known = json.load(file)
    except (OSError, ValueError):
        return False
    links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    paths = (os.readlink(e) for e in links if os.path.isfile(e) and os.lstat(e).st_mode & 0o200)
    return any(path not in known and not path.startswith(("/dev/", "/memfd")) for path in paths)


def attach(serialization: ModuleType) -> None:
    """Note the files of `torch.save`, which opens them in C++, where Python does not see it."""
    if original := getattr(serialization, "_open_zipfile_writer", None):

        @functools.wraps(original)
        def open_and_note(target: Any, *args: Any, **kwargs: Any) -> Any:
            _note(target)
            return original(target, *args, **kwargs)

        vars(serialization)["_open_zipfile_writer"] = open_and_note

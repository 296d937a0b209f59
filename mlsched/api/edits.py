"""Which of a project's source files have been edited since a job ran them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from mlsched.api.snapshot import CLUTTER, MAX_FILES, root_of

_SOURCE = (".py", ".sh", ".bash", ".r", ".jl", ".lua", ".c", ".cc", ".cpp", ".cu", ".h", ".pyx")
#: Jobs write such files too, so they count only where the command names them.
_CONFIGURATION = (".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin")


def _files(root: Path) -> Iterator[str]:
    for folder, subfolders, names in os.walk(root):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in subfolders
        subfolders[:] = (
            name for name in subfolders if not (is_environment or name[0] == "." or name in CLUTTER)
        )
        yield from (os.path.join(folder, name) for name in names)


def edited_since(cwd: str, command: Sequence[str], moment: float) -> list[str]:
    """List the sources changed after `moment`, by ctime, which `cp -p` cannot put back."""
    if not os.path.isdir(cwd):
        return []
    words = [word for each in command for word in each.replace("=", " ").split()]
    named = [w for w in words if w.lower().endswith(_SOURCE + _CONFIGURATION) or w == command[0]]
    found = islice(_files(root_of(Path(cwd).resolve())[0]), MAX_FILES)
    edited: dict[str, None] = {}
    for path in [*named, *(each for each in found if each.lower().endswith(_SOURCE))]:
        with suppress(OSError):
            if os.stat(full := os.path.realpath(os.path.join(cwd, path))).st_ctime > moment:
                edited[os.path.relpath(full, os.path.realpath(cwd))] = None
    return list(edited)

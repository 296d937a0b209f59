"""The torch loop's checkpoints, each whole or absent. The one before the latest is kept too."""

import copy
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch

from .step_folders import sync

KEPT = 2
_NAME = re.compile(r"checkpoint-(\d+)\.pt")


def _newest_first(folder: Path) -> list[Path]:
    found = {int(m[1]): path for path in folder.glob("*.pt") if (m := _NAME.fullmatch(path.name))}
    return [found[number] for number in sorted(found, reverse=True)]


def _read(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


def _plain(value: Any) -> Any:
    """Convert NumPy scalars to Python's, since `weights_only` loading refuses them."""
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return value.item()
    if isinstance(value, dict):
        result = copy.copy(value)  # a module's state has its version as an attribute
        for key, each in value.items():
            result[key] = _plain(each)
        return result
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _check(draft: Path) -> None:
    """Raise TypeError if the file could not be loaded, at the first save and not on resume."""
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(draft):
        draft.unlink()
        raise TypeError(
            f"a checkpoint with {', '.join(unsafe)} could not be read back; keep tensors and plain "
            "values in each state_dict, or call torch.serialization.add_safe_globals first"
        )


def save(folder: Path, number: int, state: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for abandoned in folder.glob(".checkpoint-*.draft"):
        abandoned.unlink(missing_ok=True)
    draft = folder / f".checkpoint-{number}.{os.getpid()}.draft"
    with draft.open("wb") as file:
        torch.save(_plain(state), file)
        file.flush()
        os.fsync(file.fileno())
    if not _newest_first(folder):
        _check(draft)
    draft.replace(folder / f"checkpoint-{number}.pt")
    sync(folder)
    for old in _newest_first(folder)[KEPT:]:
        old.unlink(missing_ok=True)


def load(folder: Path) -> dict[str, Any] | None:
    """Load the latest readable checkpoint. If all are damaged, raise rather than start over."""
    damaged = []
    for path in _newest_first(folder):
        try:
            state: dict[str, Any] = _read(path)
        except Exception as error:
            print(f"mlsched: cannot read {path}: {error}", file=sys.stderr)
            damaged.append(path)
            continue
        for each in damaged:
            each.replace(each.with_suffix(".damaged"))
        return state
    if damaged:
        raise RuntimeError(f"no checkpoint in {folder} can be read; remove them to start afresh")
    return None

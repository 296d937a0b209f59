"""Redirecting an editable install of the project to the job's snapshot."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Unfrozen:
    """A last finder, for what a snapshot leaves out, such as an extension built in place."""

    def __init__(self, origin: str, tree: str) -> None:
        self._origin, self._tree = origin, tree

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        inside = (each for each in path or () if each.startswith(self._tree + os.sep))
        return PathFinder.find_spec(name, [self._origin + p[len(self._tree) :] for p in inside])


def redirect(origin: str, tree: str) -> None:
    """Point imports from `origin`, the folder that was frozen, at its copy `tree`."""

    def frozen(path: str) -> str:
        real = os.path.realpath(path) + os.sep
        if not real.startswith(origin + os.sep) or real.startswith(tree + os.sep):
            return path
        copy = tree + real[len(origin) : -1]
        is_there = os.path.exists(copy) or os.path.exists(copy + ".py")
        return copy if is_there and "-packages" not in real else path

    # An editable install is a line on the path, or a finder with a table of places.
    sys.path[:] = map(frozen, sys.path)
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            places, spaces = (getattr(module, each, {}) for each in ("MAPPING", "NAMESPACES"))
            places.update({package: frozen(path) for package, path in places.items()})
            spaces.update({package: list(map(frozen, each)) for package, each in spaces.items()})
    for finder in sys.meta_path:
        places = getattr(finder, "_redirections", {})  # that of the `editables` package
        places.update({package: frozen(path) for package, path in places.items()})
    sys.meta_path.append(_Unfrozen(origin, tree))

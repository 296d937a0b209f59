"""Reading a caller's local variable, for what a trainer does not pass to its callbacks."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


def callers_local(name: str, fits: Callable[[Any], bool]) -> Any:
    frame = inspect.currentframe()
    while frame:
        if name in frame.f_code.co_varnames and fits(value := frame.f_locals.get(name)):
            return value
        frame = frame.f_back
    raise LookupError(f"no caller has a fitting `{name}`")

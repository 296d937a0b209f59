"""Keeping a hook from breaking a job. One that cannot work says so once, and turns itself off."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..reporting import stop_listening
from ..startup import GROUP_VARIABLE

_Method = TypeVar("_Method", bound=Callable[..., Any])


class SeparateWorkers(RuntimeError):
    """The one error that a hook raises on purpose."""


@functools.lru_cache(maxsize=64)
def say(message: str) -> None:
    print(f"mlsched: {message}", file=sys.stderr, flush=True)


def stand_aside(cause: str) -> None:
    say(f"{cause}; the trainer is left alone, and only its output is read")


def is_known(package: str, oldest: tuple[int, int], last_major: int) -> bool:
    version = str(getattr(sys.modules[package], "__version__", "of no version"))
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not (known := oldest <= numbers < (last_major + 1,)):
        stand_aside(f"{package} {version} is not a version that mlsched knows")
    return known


def guarded(method: _Method) -> _Method:
    """Make an error in a callback's method turn the hook off, unless the script added it."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_off:
            return None
        try:
            return method(self, *args, **kwargs)
        except SeparateWorkers:
            raise
        except Exception as error:
            if self._is_explicit:
                raise
            self._is_off = True
            stop_listening()
            stand_aside(f"its hook failed in {method.__name__} ({error!r})")

    return cast(_Method, call)


def is_ours(callback: object) -> bool:
    """Whether the script has taken this callback from mlsched, of any release."""
    return any(each.__module__.startswith("mlsched.") for each in type(callback).__mro__)


def require_one_group(size: int, remedy: str) -> None:
    """Raise unless the workers form one group, as each would train alone into the same files."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        size = max(size, distributed.get_world_size())
    if size < (workers := int(os.environ.get(GROUP_VARIABLE, 1))):
        raise SeparateWorkers(
            f"mlsched: this job has {workers} workers, and they have not formed one group, so each "
            f"would train alone. {remedy.format(workers=workers)} For separate runs use --array."
        )

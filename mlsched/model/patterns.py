"""Regular expressions that are compiled on first use, since most commands use few of them."""

import re
from typing import cast


class _Lazy:
    def __init__(self, pattern: str, flags: int) -> None:
        self._terms = (pattern, flags)

    def __getattr__(self, name: str) -> object:
        setattr(self, name, found := getattr(re.compile(*self._terms), name))
        return found


def lazy(pattern: str, flags: int = 0) -> re.Pattern[str]:
    return cast("re.Pattern[str]", _Lazy(pattern, flags))

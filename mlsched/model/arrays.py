"""Many jobs from one submission: arrays, and sweeps, whose jobs each get their own values."""

import re
from itertools import pairwise

from msgspec import Struct

from mlsched.model.progress import Trace

MAX_JOBS = 10_000
MAX_HALVED_JOBS = 1000
NAME_PATTERN = r"[A-Za-z_][\w.-]{0,63}"
#: A placeholder such as `{lr}`. `${NAME}` is left for the shell.
_BLANK = re.compile(rf"(?<!\$)\{{({NAME_PATTERN})\}}")


class Array(Struct, frozen=True, omit_defaults=True):
    """What a submission is to be expanded into."""

    indices: tuple[int, ...]
    #: How many may run at once.
    limit: int | None = None
    names: tuple[str, ...] = ()
    #: For each index, a value for each name.
    points: tuple[tuple[str, ...], ...] = ()
    #: The array whose failed jobs these are.
    rerun_of: str | None = None
    #: The original array's extent, so that a job which takes shard I of N gets the same shard.
    extent: tuple[int, int, int] | None = None
    step: int = 1


class Element(Struct, frozen=True, omit_defaults=True):
    """One job's place in its array."""

    index: int
    limit: int | None = None
    parameters: dict[str, str] = {}
    #: The lowest and highest index of the array, and its size.
    extent: tuple[int, int, int] = (0, 0, 0)
    #: The distance between its indices, if that is even.
    step: int = 1

    def fill(self, text: str) -> str:
        return _BLANK.sub(lambda blank: self.parameters.get(blank[1], blank[0]), text)


class ArrayRecord(Struct, omit_defaults=True):
    """What the scheduler keeps about an array, beside its jobs."""

    #: The name, with its `{NAME}` placeholders unfilled.
    name: str
    indices: tuple[int, ...]
    rerun_of: str | None = None
    has_failures: bool = False
    finished_at: float | None = None
    #: For halving: the curves of its better jobs by id, and whether they are validation curves.
    traces: dict[str, Trace] = {}
    validated: bool = False


def blanks(text: str) -> set[str]:
    return set(_BLANK.findall(text))


def elements(array: Array, only: int | None = None) -> list[Element]:
    indices = array.indices
    extent = array.extent or (min(indices, default=0), max(indices, default=0), len(indices))
    gaps = {later - earlier for earlier, later in pairwise(indices)}
    step = array.step if array.extent or len(gaps) != 1 else gaps.pop()
    return [
        Element(index, array.limit, dict(zip(array.names, point, strict=False)), extent, step)
        for index, point in zip(indices, array.points or [()] * len(indices), strict=False)
        if only in (None, index)
    ]

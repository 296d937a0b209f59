"""Many jobs from one submission: arrays, and sweeps, whose jobs each get their own values."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from mlsched.errors import BadInput
from mlsched.model import values
from mlsched.model.patterns import lazy

MAX_JOBS = 10_000
MAX_HALVED_JOBS = 1000
MAX_INDEX = 999_999
MAX_NAMES = 30
_NAME = r"[A-Za-z_][\w.-]{0,63}"
#: `${NAME}` is the shell's.
_BLANK = lazy(rf"(?<!\$)\{{({_NAME})\}}")
_RANGE = lazy(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?")
_DRAW = lazy(r"(log|uniform|int):([^:]*):([^:]*)", re.IGNORECASE)
_MISTYPED_DRAW = lazy(r"(log|uniform|int):[^,]*|[a-z_-]+(:-?[\d.][\d.e+-]*){2}", re.I)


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
    #: That array's, so that a job which takes shard I of N gets the same shard again.
    extent: tuple[int, int, int] | None = None


class Element(Struct, frozen=True, omit_defaults=True):
    """One job's place in its array."""

    index: int
    limit: int | None = None
    parameters: dict[str, str] = {}
    #: The lowest and highest index of the array, and its size.
    extent: tuple[int, int, int] = (0, 0, 0)

    def fill(self, text: str) -> str:
        return _BLANK.sub(lambda blank: self.parameters.get(blank[1], blank[0]), text)


class ArrayRecord(Struct, omit_defaults=True):
    """What the scheduler keeps about an array, beside its jobs."""

    #: With its blanks not filled.
    name: str
    indices: tuple[int, ...]
    rerun_of: str | None = None
    has_failures: bool = False
    finished_at: float | None = None
    #: For halving: the sorted losses with which jobs came to each rung, and whether they are
    #: validation losses.
    rungs: list[list[float]] = []
    validated: bool = False


class Selection(NamedTuple):
    #: Empty for all the points of a sweep.
    indices: tuple[int, ...]
    limit: int | None


class Draw(NamedTuple):
    """A range that values are drawn from."""

    kind: str
    low: float
    high: float


Axes = dict[str, tuple[str, ...] | Draw]


def blanks(text: str) -> set[str]:
    return set(_BLANK.findall(text))


def parse_selection(value: object) -> Selection:
    """Read `0-99`, `1,3,10-20:5` or `0-99%10`; or `%10` alone, for a sweep."""
    if isinstance(value, range | list | tuple):
        value = ",".join(map(str, value[: MAX_JOBS + 1]))
    listed, percent, limit = "".join(values.text(100_000)(value).split()).partition("%")
    indices: dict[int, None] = {}
    for part in listed.split(",") if listed or not percent else ():
        if not (match := _RANGE.fullmatch(part)) or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("expected indices such as 0-99, 1,3,7 or 0-99:2, and perhaps %10")
        span = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        indices.update(dict.fromkeys(span[: MAX_JOBS + 1]))
        if len(indices) > MAX_JOBS or span[-1] > MAX_INDEX:
            raise ValueError(f"expected at most {MAX_JOBS} indices, none above {MAX_INDEX}")
    try:
        return Selection(
            tuple(sorted(indices)), values.whole(1, MAX_JOBS)(limit) if percent else None
        )
    except ValueError as error:
        raise ValueError(f"after the %, {error}") from None


def parse_axes(value: object) -> Axes:
    """Read a mapping, one `NAME=a,b,c`, or a list of them."""
    if isinstance(value, Mapping):
        given = list(value.items())
    else:
        lines = value if isinstance(value, list | tuple) else [value]
        given = [str(line).partition("=")[::2] for line in lines]
    axes = {str(name).strip(): _axis(choices) for name, choices in given}
    if not 0 < len(given) <= MAX_NAMES or not all(re.fullmatch(_NAME, name) for name in axes):
        raise ValueError(f"expected NAME=a,b,c for up to {MAX_NAMES} names")
    if len(axes) < len(given):
        raise ValueError("a name is given twice")
    return axes


def _axis(given: object) -> tuple[str, ...] | Draw:
    if isinstance(given, str) and (draw := _DRAW.fullmatch(given.strip())):
        kind = draw[1].lower()
        parse = values.whole(-(10**15), 10**15) if kind == "int" else values.between(-1e300, 1e300)
        low, high = parse(draw[2]), parse(draw[3])
        if low > high or (kind == "log" and low <= 0):
            raise ValueError(f"expected {kind}:LOW:HIGH, rising{' and above 0' * (kind == 'log')}")
        return Draw(kind, low, high)
    if isinstance(given, str) and _MISTYPED_DRAW.fullmatch(given.strip()):
        raise ValueError("expected a range as uniform:LOW:HIGH, log:LOW:HIGH or int:LOW:HIGH")
    if isinstance(given, str):
        given = [word.strip() for word in given.split(",")]
    choices = given if isinstance(given, range | list | tuple) else [given]
    if not 0 < len(choices) <= MAX_JOBS or "" in choices:
        raise ValueError(f"expected NAME=a,b,c with 1 to {MAX_JOBS} values, none of them empty")
    return tuple(values.text(1000)(str(c) if isinstance(c, bool) else c) for c in choices)


def validate(array: Array) -> None:
    parsed = parse_selection(array.indices).indices if array.indices else None
    sizes = {len(point) for point in array.points}
    if (
        parsed != array.indices
        or (array.limit is not None and array.limit < 1)
        or len(array.points) != (len(array.indices) if array.names else 0)
        or sizes - {len(array.names)}
        or any("\0" in value or len(value) > 1000 for point in array.points for value in point)
    ):
        raise BadInput("the array's indices and values do not fit together")


def elements(array: Array, only: int | None = None) -> list[Element]:
    indices = array.indices
    extent = array.extent or (min(indices, default=0), max(indices, default=0), len(indices))
    return [
        Element(index, array.limit, dict(zip(array.names, point, strict=False)), extent)
        for index, point in zip(indices, array.points or [()] * len(indices), strict=False)
        if only in (None, index)
    ]

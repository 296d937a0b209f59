"""Reading `--array` and `--sweep`, and turning them into the indices and values of jobs."""

import math
import re
from collections.abc import Iterable, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from mlsched.errors import BadInput
from mlsched.model import arrays, values
from mlsched.model.arrays import MAX_JOBS, NAME_PATTERN, Array

if TYPE_CHECKING:
    from random import Random

Point = tuple[str, ...]


MAX_INDEX = 999_999
MAX_NAMES = 30
_RANGE = r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?"
_DRAW = r"(?i)(log|uniform|int):([^:]*):([^:]*)"
_MISTYPED_DRAW = r"(?i)(log|uniform|int):[^,]*|[a-z_-]+(:-?[\d.][\d.e+-]*){2}"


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


def parse_selection(value: object) -> Selection:
    """Read `0-99`, `1,3,10-20:5` or `0-99%10`; or `%10` alone, for a sweep."""
    if isinstance(value, range | list | tuple):
        value = ",".join(map(str, value[: MAX_JOBS + 1]))
    listed, percent, limit = "".join(values.text(100_000)(value).split()).partition("%")
    indices: dict[int, None] = {}
    for part in listed.split(",") if listed or not percent else ():
        if not (match := re.fullmatch(_RANGE, part)) or int(match[2] or match[1]) < int(match[1]):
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
    if not 0 < len(given) <= MAX_NAMES or not all(
        re.fullmatch(NAME_PATTERN, name) for name in axes
    ):
        raise ValueError(f"expected NAME=a,b,c for up to {MAX_NAMES} names")
    if len(axes) < len(given):
        raise ValueError("a name is given twice")
    return axes


def _axis(given: object) -> tuple[str, ...] | Draw:
    if isinstance(given, str) and (draw := re.fullmatch(_DRAW, given.strip())):
        kind = draw[1].lower()
        parse = values.whole(-(10**15), 10**15) if kind == "int" else values.between(-1e300, 1e300)
        low, high = parse(draw[2]), parse(draw[3])
        if low > high or (kind == "log" and low <= 0):
            raise ValueError(f"expected {kind}:LOW:HIGH, rising{' and above 0' * (kind == 'log')}")
        return Draw(kind, low, high)
    if isinstance(given, str) and re.fullmatch(_MISTYPED_DRAW, given.strip()):
        raise ValueError("expected a range as uniform:LOW:HIGH, log:LOW:HIGH or int:LOW:HIGH")
    if isinstance(given, str):
        given = [word.strip() for word in given.split(",")]
    choices = given if isinstance(given, range | list | tuple) else [given]
    if not 0 < len(choices) <= MAX_JOBS or "" in choices:
        raise ValueError(f"expected NAME=a,b,c with 1 to {MAX_JOBS} values, none of them empty")
    return tuple(values.text(1000)(str(c) if isinstance(c, bool) else c) for c in choices)


def check_array(array: Array) -> None:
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


def build_array(options: Mapping[str, Any]) -> Array:
    selection: Selection = options.get("array", Selection((), None))
    if not (axes := options.get("sweep")):
        if options.keys() & {"samples", "sweep_seed"}:
            raise BadInput("--samples and --sweep-seed go with --sweep")
        if not selection.indices:
            raise BadInput("--array needs indices, as in 0-99%10, unless there is a --sweep")
        return Array(*selection)
    from random import Random  # slow to load, and only a sweep needs it

    if samples := options.get("samples"):
        points = _sample(axes, samples, Random(options.get("sweep_seed")))
    else:
        points = _grid(axes)
        if options.get("stop") == "halving":
            # In a grid's own order the jobs may get better and better, and then none is stopped.
            Random(options.get("sweep_seed", 0)).shuffle(points)
    indices = selection.indices or tuple(range(len(points)))
    if indices[-1] >= len(points):
        raise BadInput(f"--array: the sweep's points have the indices 0 to {len(points) - 1}")
    return Array(indices, selection.limit, tuple(axes), tuple(points[index] for index in indices))


def check_blanks(array: Array, texts: Iterable[str]) -> None:
    """Reject a sweep name that is never used, since every value would run the same job."""
    used = {name for text in texts for name in arrays.blanks(text)}
    if unused := [name for name in array.names if name not in used]:
        raise BadInput(f"--sweep {unused[0]}: neither the command nor --env has {{{unused[0]}}}")


def _grid(axes: Axes) -> list[Point]:
    if drawn := [name for name, axis in axes.items() if isinstance(axis, Draw)]:
        raise BadInput(f"--sweep {drawn[0]} is a range, so give the number of --samples")
    if (size := math.prod(map(len, axes.values()))) > arrays.MAX_JOBS:
        raise BadInput(
            f"the grid has {size} points, and the limit is {arrays.MAX_JOBS}; "
            "draw some of them with --samples"
        )
    return list(product(*(map(str, axis) for axis in axes.values())))


def _sample(axes: Axes, count: int, chance: "Random") -> list[Point]:
    points: dict[Point, None] = {}
    for _ in range(20 * count + 100):
        points[tuple(_draw(axis, chance) for axis in axes.values())] = None
        if len(points) == count:
            return list(points)
    raise BadInput(f"--samples {count}: the sweep has only {len(points)} different points")


def _draw(axis: Point | Draw, chance: "Random") -> str:
    if not isinstance(axis, Draw):
        return chance.choice(axis)
    if axis.kind == "int":
        return str(chance.randint(int(axis.low), int(axis.high)))
    if axis.kind == "log":
        value = math.exp(chance.uniform(math.log(axis.low), math.log(axis.high)))
    else:
        value = chance.uniform(axis.low, axis.high)
    # Enough digits to tell a thousand values of the range apart.
    width = (axis.high - axis.low) / max(abs(axis.low), abs(axis.high), 1e-300)
    return f"{value:.{min(17, 5 - math.floor(math.log10(width or 1)))}g}"

"""Turning `--array` and `--sweep` into the indices and values of an array's jobs."""

import math
import random
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from mlsched.errors import BadInput
from mlsched.model import arrays
from mlsched.model.arrays import Array, Axes, Draw, Selection

Point = tuple[str, ...]


def build_array(options: Mapping[str, Any]) -> Array:
    selection: Selection = options.get("array", Selection((), None))
    if not (axes := options.get("sweep")):
        if options.keys() & {"samples", "sweep_seed"}:
            raise BadInput("--samples and --sweep-seed go with --sweep")
        if not selection.indices:
            raise BadInput("--array needs indices, as in 0-99%10, unless there is a --sweep")
        return Array(*selection)
    if samples := options.get("samples"):
        points = _sample(axes, samples, random.Random(options.get("sweep_seed")))
    else:
        points = _grid(axes)
        if options.get("stop") == "halving":
            # In a grid's own order the jobs may get better and better, and then none is stopped.
            random.Random(options.get("sweep_seed", 0)).shuffle(points)
    indices = selection.indices or tuple(range(len(points)))
    if indices[-1] >= len(points):
        raise BadInput(f"--array: the sweep's points have the indices 0 to {len(points) - 1}")
    return Array(indices, selection.limit, tuple(axes), tuple(points[index] for index in indices))


def check_blanks(array: Array, texts: Iterable[str]) -> None:
    """A name that fills nothing would run the same job again and again."""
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


def _sample(axes: Axes, count: int, chance: random.Random) -> list[Point]:
    points: dict[Point, None] = {}
    for _ in range(20 * count + 100):
        points[tuple(_draw(axis, chance) for axis in axes.values())] = None
        if len(points) == count:
            return list(points)
    raise BadInput(f"--samples {count}: the sweep has only {len(points)} different points")


def _draw(axis: Point | Draw, chance: random.Random) -> str:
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

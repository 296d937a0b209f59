"""The sizes of generated queries."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mlsched.errors import BadInput
from mlsched.model import values, wording
from mlsched.sim.readers import table

#: Each query's size is picked from these, with equal chances.
Sizes = NDArray[np.int64]
#: The distribution that DeepRecSys's scripts use. Its median is 164.
RECOMMENDATION = "lognormal:5.1,0.2"
FORMS = "N, normal:MEAN,DEVIATION, lognormal:MU,SIGMA or a file"
MAX_FILE_BYTES = 16 << 20
_DRAWS = 100_000


def parse_sizes(given: str, max_size: int) -> Sizes:
    kind, _, rest = re.sub(r"\s", "", given.lower()).partition(":")
    try:
        if kind == "fixed" or re.fullmatch(r"[-+]?[\d.]+", given.strip()):
            return np.array([values.whole(1, max_size)(rest or kind)])
        if kind in ("normal", "lognormal"):
            return _draw(kind, [values.number(part) for part in re.split("[,:]", rest)], max_size)
    except ValueError as error:
        raise BadInput(f"--sizes {wording.excerpt(given)}: {error}") from None
    if not Path(given).exists():
        raise BadInput(f"--sizes {wording.excerpt(given)}: no such file; expected {FORMS}")
    return _read(Path(given), max_size)


def _draw(kind: str, numbers: list[float], max_size: int) -> Sizes:
    """Draw sizes, rounded and clipped between 1 and the largest that the service takes."""
    if len(numbers) != 2 or min(numbers) < 0:
        raise ValueError(f"expected {FORMS}, with no negative number")
    if numbers[0] > (max_size if kind == "normal" else np.log(max_size)):
        hint = "" if kind == "normal" else "; MU is the logarithm of the median"
        raise ValueError(f"most queries would be above the limit of {max_size} items{hint}")
    drawn = getattr(np.random.default_rng(0), kind)(*numbers, _DRAWS)
    return np.array(drawn.clip(1, max_size).round(), np.int64)


def _read(path: Path, max_size: int) -> Sizes:
    """A table with the column `size`, and perhaps `count`; or one number on each line."""
    text = table.read_text(path, MAX_FILE_BYTES)
    if found := table.Table.find(path, text, ["size"]):
        weighted = found.has("count")
        rows = [(r.whole("size", 1, max_size), r.number("count") if weighted else 1) for r in found]
    else:
        rows = [(size, 1) for size in _plain(path, text, max_size)]
    if not (total := sum(count for _, count in rows)):
        raise BadInput(f"{path}: expected one size on each line, or a table with the column size")
    sizes, shares = np.array([size for size, _ in rows]), [count / total for _, count in rows]
    if len(set(shares)) == 1:
        return sizes
    return np.random.default_rng(0).choice(sizes, _DRAWS, p=shares)


def _plain(path: Path, text: str, max_size: int) -> list[int]:
    sizes: list[int] = []
    check, has_begun = values.whole(1, max_size), False
    for number, line in enumerate(text.split("\n"), 1):
        cell = line.strip(table.SEPARATORS + " \"'\u00a0")
        is_title = not has_begun and re.search(r"[^\W\d]{2}", cell)
        is_header = cell.lower() == "size"
        has_begun = has_begun or is_header or (cell[:1].isdecimal() and not is_title)
        if is_title or is_header or not cell.strip("-#") or cell.startswith("# "):
            continue
        try:
            sizes.append(check(cell))
        except ValueError as error:
            raise BadInput(f"{path}: line {number}: {wording.excerpt(cell)}: {error}") from None
    return sizes

"""Lists of names in Slurm's short form: `gpu[01-03,07],login`."""

import re
from collections.abc import Iterable
from itertools import groupby, product
from math import prod

_MOST_NAMES = 65536
_ITEM = re.compile(r"(?:[^\[\],\s]|\[[^\[\]]*\])+")
_NUMBERED = re.compile(r"([A-Za-z_](?:[\w.-]*[A-Za-z_.-])?)([0-9]{1,9})")


def expand(text: str) -> list[str]:
    names: list[str] = []
    if _ITEM.sub("", text).strip(", \t\n"):
        raise ValueError("expected names such as gpu[1-3,7],login")
    for item in _ITEM.findall(text):
        parts = re.split(r"\[(.*?)\]", item)
        choices = [_numbers(part) if n % 2 else [part] for n, part in enumerate(parts)]
        if len(names) + prod(map(len, choices)) > _MOST_NAMES:
            raise ValueError(f"expected at most {_MOST_NAMES} names")
        names += map("".join, product(*choices))
    return names


def _numbers(text: str) -> list[str]:
    numbers: list[str] = []
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not (match and 0 < len(span) <= _MOST_NAMES - len(numbers)):
            raise ValueError(f"bad range [{part[:40]}]")
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def ranges(numbers: Iterable[object]) -> str:
    """`1-3,7` for numbers in that order. Leading zeros are kept."""
    runs: list[list[str]] = []
    for number in map(str, numbers):
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ",".join("-".join(run) for run in runs)


def compress(names: Iterable[str]) -> str:
    """The names stay in their order. Addresses are left as they are."""
    split = (m.groups() if (m := _NUMBERED.fullmatch(name)) else (name, "") for name in names)
    items = []
    for (prefix, is_numbered), same in groupby(split, lambda each: (each[0], bool(each[1]))):
        numbers = [number for _, number in same]
        is_range = is_numbered and len(numbers) > 1
        items += [f"{prefix}[{ranges(numbers)}]"] if is_range else [prefix + n for n in numbers]
    return ",".join(items)


def natural_order(name: str) -> list[str | int]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]{1,9})", name))]


def repeats(counts: Iterable[int]) -> str:
    """A count for each node, as Slurm writes it: `2(x3),1`."""
    runs = ((count, len(list(same))) for count, same in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)

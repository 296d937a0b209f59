"""Parsers for the values that people type. Each raises ValueError saying what it expects."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, timedelta

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_MIB_PER_UNIT = {"k": 2**-10, "m": 1, "g": 2**10, "t": 2**20}
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION_PART = (
    _NUMBER + r"\s*(ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w)\s*"
)
MAX_SECONDS = 10 * 365 * 86400
MAX_MIB = 2**30


def number(value: object) -> float:
    if not isinstance(value, bool):
        try:
            parsed = float(value)  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError):
            pass
        else:
            if math.isfinite(parsed):
                return parsed
    raise ValueError("expected a finite number")


def between(low: float, high: float) -> Callable[[object], float]:
    def parse(value: object) -> float:
        if not low <= (parsed := number(value)) <= high:
            raise ValueError(f"expected a number from {low:g} to {high:g}")
        return parsed

    return parse


def whole(low: int, high: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        try:
            parsed = number(value)
        except ValueError:
            parsed = math.nan
        if not (low <= parsed <= high and parsed.is_integer()):
            raise ValueError(f"expected a whole number from {low} to {high}")
        return int(parsed)

    return parse


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false")
    return word in ("true", "yes", "on", "1")


def choice(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(f"expected one of {', '.join(words)}")
        return word

    return parse


def text(max_length: int) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if hasattr(value, "__fspath__"):
            value = value.__fspath__()
        if isinstance(value, bool) or not isinstance(value, str | int | float) or value == "":
            raise ValueError("expected some text")
        if len(parsed := str(value)) > max_length:
            raise ValueError(f"expected at most {max_length} characters")
        if re.search("[\0\ud800-\udfff]", parsed):
            raise ValueError("expected valid UTF-8 without NUL characters")
        return parsed

    return parse


def pairs(value: object) -> dict[str, str]:
    """Read a mapping, one `KEY=VALUE`, or a list of them."""
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, str | list | tuple):
        parts = [str(p).partition("=") for p in ([value] if isinstance(value, str) else value)]
        items = [(key, item if equals else None) for key, equals, item in parts]
    else:
        raise ValueError("expected KEY=VALUE")
    parsed = {}
    for key, item in items:
        if (
            item is None
            or isinstance(item, Mapping | list)
            or not re.fullmatch(r"[^=\s]+", str(key))
        ):
            raise ValueError("expected KEY=VALUE")
        item = str(item).lower() if isinstance(item, bool) else str(item)
        parsed[text(256)(str(key))] = item and text(100_000)(item)
    return parsed


def exact_size_mib(value: object) -> float:
    """Read `512M`, `8G` or `8GiB`, all binary. A bare number is MiB."""
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])(?:i?b?))?", str(value).strip().lower())
    mib = float(match[1]) * _MIB_PER_UNIT[match[2] or "m"] if match else 0
    if not 0 < mib <= MAX_MIB:
        raise ValueError("expected a size such as 512M or 8G")
    return mib


def size_mib(value: object) -> int:
    return math.ceil(exact_size_mib(value))


def seconds(value: object) -> float:
    """Read `90s`, `1h30m`, `2d` or `1:30:00`. A bare number is seconds."""
    word = str(value).strip().lower()
    if isinstance(value, timedelta):
        parsed = value.total_seconds()
    elif re.fullmatch(_NUMBER, word):
        parsed = float(word)
    elif clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", word):
        parsed = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif 0 < len(word) < 100 and not re.sub(_DURATION_PART, "", word):
        parsed = sum(
            float(amount) * _SECONDS_PER_UNIT[unit if unit == "ms" else unit[0]]
            for amount, unit in re.findall(_DURATION_PART, word)
        )
    else:
        parsed = -1
    if not 0 <= parsed <= MAX_SECONDS:
        raise ValueError("expected a duration such as 90s, 45m, 1h30m or 2d, up to 10 years")
    return parsed


def positive_seconds(value: object) -> float:
    if (parsed := seconds(value)) == 0:
        raise ValueError("expected a duration above zero")
    return parsed


def moment(value: object) -> float | datetime:
    """Read a duration from now, as seconds, or an ISO time."""
    try:
        if isinstance(value, date) or re.match(r"\s*\d{4}-\d", str(value)):
            return datetime.fromisoformat(str(value).strip())
        return positive_seconds(value)
    except ValueError:
        raise ValueError(
            "expected a duration such as 4h, or an ISO time such as 2030-01-31T18:00"
        ) from None


def key_name(key: object) -> str:
    """Fold the spellings of one name together: `--GPU-Mem` is `gpu_mem`."""
    return re.sub(r"[-\s]+", "_", str(key).strip().lstrip("-").lower())


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: its nearest neighbour, or all valid ones."""
    from difflib import get_close_matches

    names = sorted(valid)
    close = get_close_matches(name, names, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(names)}"


def span(low: int, high: int) -> Callable[[object], tuple[int, int]]:
    """Read `N` or `MIN:MAX`."""

    def parse(value: object) -> tuple[int, int]:
        parts = value if isinstance(value, list | tuple) else str(value).split(":")
        try:
            ends = [whole(low, high)(part) for part in parts]
        except ValueError:
            ends = []
        if not 1 <= len(ends) <= 2:
            raise ValueError(f"expected N or MIN:MAX, from {low} to {high}")
        if ends[0] > ends[-1]:
            raise ValueError("expected N or MIN:MAX, with the smaller number first")
        return ends[0], ends[-1]

    return parse

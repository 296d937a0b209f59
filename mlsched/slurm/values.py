"""Values as Slurm writes them. Each parser raises ValueError, saying what it expects."""

import os
import re
import signal
from contextlib import suppress
from datetime import datetime, timedelta

from mlsched.model import values
from mlsched.slurm.options import Options

count = values.whole(1, 100_000)
_TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?")
_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p", "%I%p")
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y")


def seconds(text: str) -> int | None:
    """Read a time limit. None is no limit."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return None
    if not (match := _TIME.fullmatch(text)):
        raise ValueError("expected MINUTES, MM:SS, HH:MM:SS or DAYS-HH[:MM[:SS]]")
    parts = [int(part) for part in match.groups()[1:] if part]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    total = int(match[1] or 0) * 86400 + sum(p * u for p, u in zip(parts, units, strict=False))
    return int(values.seconds(total)) or None


def size_mib(text: str) -> float:
    """0 is all the memory."""
    return 0 if re.fullmatch(r"0+[a-zA-Z]*", text) else values.exact_size_mib(text)


def node_range(text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    if count(low) > count(high or low):
        raise ValueError("the minimum is above the maximum")
    return count(low), count(high or low)


def gpus(text: str) -> tuple[int, str | None]:
    """Read `[TYPE:]N`, or a type alone for one GPU. Returns the count and the type."""
    words = text.split(":") if text else []
    has_count = words and (len(words) > 1 or not words[-1][:1].isalpha())
    number = values.whole(0, 100_000)(words.pop()) if has_count else 1
    if len(words) > 1:
        raise ValueError("expected [TYPE:]NUMBER")
    return number, words[0] if words else None


def gres(text: str) -> tuple[int | None, str | None, list[str]]:
    """Returns the count and the type of the GPUs, and the resources that are not GPUs."""
    found, others = [], []
    for part in text.split(",") if text.lower() != "none" else ["gpu:0"]:
        name, _, rest = part.removeprefix("gres/").removeprefix("gres:").partition(":")
        found += [gpus(rest)] if name.lower() == "gpu" else []
        others += [part] if name.lower() != "gpu" else []
    if len({kind for _, kind in found}) > 1:
        raise ValueError("a job takes GPUs of one type")
    return sum(n for n, _ in found) if found else None, found[0][1] if found else None, others


def gpus_of(options: Options, name: str) -> tuple[int | None, str | None]:
    """The count and the type of the GPUs that the option asks for."""
    found = options.get(name, gres) if name == "gres" else options.get(name, gpus)
    return found[:2] if found else (None, None)


def signal_number(text: str) -> int:
    if text.isdecimal() and 0 < int(text) < signal.NSIG:
        return int(text)
    with suppress(KeyError):
        return int(signal.Signals[f"SIG{text.upper().removeprefix('SIG')}"])
    raise ValueError(f"unknown signal {text!r}")


def moment(text: str, now: float, *, ahead: bool) -> float:
    """Read a point in time. With `ahead`, a time of day that has passed means tomorrow's."""
    text, today = text.strip().lower(), datetime.fromtimestamp(now)
    if match := re.fullmatch(r"now(?:([+-]\d{1,9})\s*([a-z]*))?", text):
        unit = next((n for name, n in _SECONDS.items() if name.startswith(match[2] or "s")), None)
        if unit:
            return now + int(match[1] or 0) * unit
    midnight = today.replace(hour=0, minute=0, second=0, microsecond=0)
    if text in ("today", "tomorrow"):
        return (midnight + timedelta(days=text == "tomorrow")).timestamp()
    text = f"{_HOURS[text]}:00" if text in _HOURS else re.sub(r"\s+(?=[ap]m)", "", text)
    for clock in _CLOCKS:
        with suppress(ValueError):
            at = datetime.combine(today, datetime.strptime(text, clock).time())
            return (at + timedelta(days=ahead and at.timestamp() < now)).timestamp()
    text = re.sub(r"^(\d\d)([/.]?)(\d\d)(?=$|[-t ](?!\d\d-))", rf"\g<0>\g<2>{today:%y}", text)
    for date in _DATES:
        for clock in ("", *(f"{joint}{each}" for joint in "t- " for each in (*_CLOCKS, "%H"))):
            with suppress(ValueError, OverflowError):
                return datetime.strptime(text, date + clock).timestamp()
    raise ValueError("expected a time such as 16:00, now+1hour or 2030-01-20T12:34:00")


def export(text: str) -> tuple[bool, dict[str, str]]:
    """Returns whether all variables are passed on, and those that are named."""
    items = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text)
    named = {}
    for name, equals, value in (item.partition("=") for item in items):
        if equals:
            named[name] = value[1:-1] if re.fullmatch(r"(['\"]).*\1", value, re.DOTALL) else value
        elif name in os.environ and name.upper() not in ("ALL", "NONE", "NIL"):
            named[name] = os.environ[name]
    return "ALL" in map(str.upper, items), named

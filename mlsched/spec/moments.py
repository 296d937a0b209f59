"""Points in time as people type them: `4h`, `18:00`, `tomorrow 9am`, `mon 8:30` or an ISO time."""

import re
import warnings
from contextlib import suppress
from datetime import date, datetime, timedelta

from mlsched.model import values

_EXPECTED = "expected a duration such as 4h, or a time such as 18:00, 'tomorrow 9am' or 2030-01-31"
_CLOCK = r"\d:\d\d|\d ?[ap]\.?m\b"
_WEEKDAY = r"\b(?:next )?(mon|tue|wed|thu|fri|sat|sun)[a-z]*,?"
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_MONTH = r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"


def upcoming(value: object, now: datetime | None = None) -> float | datetime:
    """Read a duration from now, as seconds, or a time. `18:00` is the next such time."""
    if isinstance(value, date):
        return datetime.fromisoformat(str(value))
    if isinstance(value, timedelta):
        return values.seconds(value)
    if len(text := " ".join(str(value).lower().split())) > 100:
        raise ValueError(_EXPECTED)
    if text == "now":
        return 0.0
    with suppress(ValueError):
        if not re.fullmatch(r"\d\d?:\d\d:\d\d", text):
            return values.seconds(re.sub(r"^(in |(now)? ?\+)", "", text))
    with suppress(ValueError):
        return datetime.fromisoformat(text.upper())
    if re.search(r"(?<![\d/.-])\d\d?[/.-]\d", re.sub(r":\d\d.*", "", text)):
        raise ValueError(
            "the order of day and month is unclear; write it as 2030-01-31 or 'Jan 31'"
        )
    return _spoken(text, now or datetime.now())


def deadline(value: object) -> float | datetime:
    """Like `upcoming`, but `1:30:00` is a duration."""
    with suppress(ValueError):
        return values.positive_seconds(value)
    return upcoming(value)


def _spoken(text: str, now: datetime) -> datetime:
    text = re.sub(r"\bnoon\b", "12:00", re.sub(r"\bmidnight\b", "0:00", text))
    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    if re.search(_MONTH, text) or re.search(r"\d{4}[/.-]\d", text):
        found = _parse(text, today)
        has_year = re.search(r"\d{4}", text)
        return (
            found
            if has_year or found.date() >= now.date()
            else _parse(f"{text} {now.year + 1}", today)
        )
    if word := re.search(r"\b(today|tonight|tomorrow)\b", text):
        day, period = today + timedelta(days=word[1] == "tomorrow"), 0
    elif word := re.search(_WEEKDAY, text):
        day, period = today + timedelta(days=(_WEEKDAYS.index(word[1]) - now.weekday()) % 7), 7
    else:
        day, period = today, 1
    clock = text.replace(word[0], "").strip() if word else text
    if not (re.search(_CLOCK, clock) or (word and word[1] != "tonight" and not clock)):
        raise ValueError(_EXPECTED)
    found = _parse(clock, day) if clock else day
    if found.date() != day.date():
        raise ValueError(_EXPECTED)
    if word and word[1] == "tonight" and found.hour < 12:
        found += timedelta(hours=12 if found.hour > 5 and "a" not in clock[-3:] else 24)
    return found + timedelta(days=period * (found.timestamp() <= now.timestamp()))


def _parse(text: str, day: datetime) -> datetime:
    from dateutil import parser  # slow to import

    try:
        with warnings.catch_warnings(action="error"):  # such as of an unknown time zone
            return parser.parse(text.upper(), default=day)
    except (ValueError, OverflowError, Warning):
        raise ValueError(_EXPECTED) from None


def timestamp(moment: float | datetime, now: float) -> float:
    if not isinstance(moment, datetime):
        return now + moment
    # The first and last years of the calendar cannot be converted from local time.
    return 0.0 if moment.year < 1971 else moment.replace(year=min(moment.year, 9996)).timestamp()

"""Numbers and times as programs and spreadsheets write them. Each parser raises ValueError."""

import math
import re
from datetime import UTC, datetime
from typing import NamedTuple

_GAPS = str.maketrans(
    {"\u00a0": None, "\u202f": None, " ": None, "'": None, "\u2019": None, "\u2212": "-"}
)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_DOTTED = re.compile(r"[+-]?[1-9]\d{0,2}(?:(?:\.\d{3})+,\d*|(?:\.\d{3}){2,})")
_DATE = re.compile(
    r"(\d{1,4})([./-])(\d{1,2})\2(\d{1,4})(?:[T ,]+(\d{1,2}):(\d\d)(?::(\d\d))?\s*([ap]m)?)?", re.I
)


class Style(NamedTuple):
    """The conventions of a whole file, which settle spellings that one cell leaves ambiguous."""

    separator: str
    decimal_comma: bool = False
    #: The order in dates with slashes. None if every date could be read either way.
    day_first: bool | None = None


def style_of(text: str, separator: str) -> Style:
    decimal_comma = separator == ";" and bool(re.search(r'(^|;)"?[\d.]+,\d+"?(;|$)', text, re.M))
    dates = set(re.findall(r"(?<![\d/])(\d\d?)/(\d\d?)/\d{4}", text)) if "/" in text else ()
    first, second = (any(int(date[part]) > 12 for date in dates) for part in (0, 1))
    return Style(separator, decimal_comma, first if first != second else None)


def number(text: str, style: Style) -> float:
    """In a file with semicolons a comma is the decimal mark, and in one with commas it is not."""
    if style.decimal_comma and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        text = text.replace(".", "")
    try:
        parsed = float(text)
    except ValueError:
        parsed = _spelled(text.translate(_GAPS), style.separator)
    if not math.isfinite(parsed):
        raise ValueError("expected a finite number")
    return parsed


def _spelled(text: str, separator: str) -> float:
    if _DOTTED.fullmatch(text):
        text = text.replace(".", "")
    elif _GROUPED.fullmatch(text):
        could_be_decimal = text.count(",") == 1 and "." not in text
        if could_be_decimal and separator not in ",;":
            raise ValueError("the comma may mark thousands or decimals; write it without one")
        if separator == "," or not could_be_decimal:
            text = text.replace(",", "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError("expected a number") from None


def moment(text: str, style: Style) -> float:
    """Seconds, or a date and time as Unix seconds. One without a zone counts as UTC."""
    if not (match := _DATE.match(text)) or _DOTTED.fullmatch(text):
        try:
            return number(text, style)
        except ValueError:
            raise ValueError("expected seconds, or a time such as 2030-01-31 18:00:00") from None
    try:
        parsed = datetime.fromisoformat(text.upper())
    except ValueError:
        if match.end() < len(text):
            raise ValueError("expected a time such as 2030-01-31 18:00:00") from None
        parsed = _calendar(match, style)
    return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()


def date(text: str, style: Style) -> float:
    """Like `moment`, but rejects a spreadsheet's serial number of days."""
    if (seconds := moment(text, style)) % 1 and 30_000 < seconds < 80_000:
        raise ValueError("it looks like a spreadsheet's count of days; format the column as dates")
    return seconds


def _calendar(match: re.Match[str], style: Style) -> datetime:
    year, month, day = match.group(1, 3, 4)
    if len(year) < 4:
        day_first = True if match[2] == "." else style.day_first
        if day_first is None or len(day) < 4:
            raise ValueError("the day and the month could be either way; write 2030-01-31")
        year, month, day = (day, month, year) if day_first else (day, year, month)
    hour, minute, second = (int(part or 0) for part in match.group(5, 6, 7))
    if match[8]:
        hour = hour % 12 + 12 * (match[8].lower() == "pm")
    return datetime(int(year), int(month), int(day), hour, minute, second)

"""Numbers and times as programs and spreadsheets write them. Each parser raises ValueError."""

import math
import re
from datetime import UTC, datetime

_GAPS = str.maketrans(
    {"\u00a0": None, "\u202f": None, " ": None, "'": None, "\u2019": None, "\u2212": "-"}
)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_DOTTED = re.compile(r"[+-]?[1-9]\d{0,2}(?:(?:\.\d{3})+,\d*|(?:\.\d{3}){2,})")
_DATE = re.compile(
    r"(\d{1,4})([./-])(\d{1,2})\2(\d{1,4})(?:[T ,]+(\d{1,2}):(\d\d)(?::(\d\d))?\s*([ap]m)?)?", re.I
)


def number(text: str, separator: str) -> float:
    """In a file with semicolons a comma is the decimal mark, and in one with commas it is not."""
    try:
        parsed = float(text)
    except ValueError:
        parsed = _spelled(text.translate(_GAPS), separator)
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


def moment(text: str, separator: str) -> float:
    """Unix seconds, from those or from a date and time. One without a zone counts as UTC."""
    try:
        return number(text, separator) if not _DATE.match(text) else _calendar(text)
    except ValueError as error:
        if "day" in str(error):
            raise
        raise ValueError("expected a time such as 2030-01-31 18:00:00") from None


def _calendar(text: str) -> float:
    try:
        parsed = datetime.fromisoformat(text.upper())
    except ValueError:
        if not (match := _DATE.fullmatch(text)):
            raise
        first, mark, month, last = match[1], match[2], int(match[3]), match[4]
        if len(first) < 4 and (mark != "." or len(last) < 4):
            raise ValueError(
                "the day and the month could be either way; write 2030-01-31"
            ) from None
        year, day = (first, last) if len(first) == 4 else (last, first)
        hour, minute, second = (int(part or 0) for part in match.group(5, 6, 7))
        if match[8]:
            hour = hour % 12 + 12 * (match[8].lower() == "pm")
        parsed = datetime(int(year), month, int(day), hour, minute, second)
    return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()

"""Quantities as people read them."""

import re

#: The prefix for a cell that a spreadsheet would take for a formula.
CSV_GUARD = "'"
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?(e-?[0-9]+)?")


def size(mib: float) -> str:
    mib = max(0, min(mib, 2**50))  # a record may hold whatever its sender made up
    return f"{mib:.0f}M" if mib < 1024 else f"{round(mib / 1024, 1):g}G"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(max(seconds, 0), 1):g}s"
    whole = round(seconds)
    for large, large_unit, small, small_unit in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if whole >= large:
            rest = whole % large // small
            return f"{whole // large}{large_unit}" + (f"{rest}{small_unit}" if rest else "")
    return f"{whole}s"


def count(amount: int, noun: str) -> str:
    return f"{amount} {noun}" if amount == 1 else f"{amount} {noun}s"


def excerpt(value: object) -> str:
    """A user's value, quoted and short enough for a one-line message."""
    shown = repr(value)
    return shown if len(shown) <= 60 else shown[:57] + "..."


def csv_cell(value: object) -> object:
    """Format a CSV cell so that no spreadsheet or terminal interprets a user's text."""
    if isinstance(value, float):
        return round(value, 6) if abs(value) >= 0.1 else float(f"{value:.6g}")
    if not isinstance(value, str):
        return str(value).lower() if isinstance(value, bool) else value
    text = "".join(char if char.isprintable() else " " for char in value)
    is_formula = text.lstrip().startswith((*"=+-@", CSV_GUARD)) and not _NEGATIVE.fullmatch(text)
    return CSV_GUARD + text if is_formula else text

"""Parsing lines whose numbers are named by a column: tables, and the rounds of boosted trees.

Each is put into the words of a plain line, `epoch: 3 val_loss: 0.4`, and then read like any other.
"""

import re

from . import line_formats

_RULES = re.compile(r"[|│┃║,;\t]")
_BORDER = re.compile(r"^ *[|│]|[|│]\s*$")
_NAME = re.compile(r"[a-z#][\w /().@%#:-]{0,40}", re.IGNORECASE)
_CELL = re.compile(r"[-+.]?\d\S*|nan|inf|-+|n/a|none", re.IGNORECASE)
_COUNTERS = {"epoch": "epoch", "ep": "epoch"} | dict.fromkeys(
    ("step", "steps", "iter", "iteration", "global_step", "batch", "round"), "step"
)
#: Matches what could be a table's row. Only such lines are worth parsing without a cue.
ROW = re.compile(rb'(?:[\s|",;]|\xe2\x94[\x82\x83]|\x1b\[[0-9;]*[A-Za-z])*(?:[a-z]+\s+)?\d')

_ROUND = re.compile(r"\[(\d{1,15})\] (?=\S)")
#: XGBoost's `validation_0-logloss:0.65` and LightGBM's `valid_1's l2: 0.65`.
_SCORE = re.compile(
    rf"(?P<set>\w+)(?:-|'s (?:(?P<part>train|valid) )?)"
    rf"(?P<name>[a-z][\w@.-]*): ?{line_formats.VALUE}",
    re.IGNORECASE,
)
_CATBOOST = re.compile(r"(\d{1,15}): learn: (\S+)(?:.*? test\d*: (\S+) best)?")
_OBJECTIVE = re.compile(r"loss|^(rmse|rmsle|mse|mae|l1|l2|huber|quantile|cross_entropy)$|nloglik")


class Tables:
    def __init__(self, wanted: set[str]) -> None:
        self._wanted = wanted
        #: The latest header for each number of columns.
        self._headers: dict[int, list[str]] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._headers)

    def spell_out(self, line: str) -> str | None:
        """Rewrite a row as `name: value` pairs. "" for a header; None if not in a table."""
        line = line.replace('"', "")
        if row := self._headers and (self._delimited_row(line) or self._row(line)):
            return row
        # Names of several words need a wider gap between them than within them.
        apart = re.split(r"\s{2,}", _RULES.sub("  ", line).strip())
        for cells in (apart, line.split()):
            if 2 <= len(cells) <= 64 and all(map(_is_name, cells)):
                names = ["_".join(re.findall(r"[a-z0-9@]+", cell.lower())) for cell in cells]
                is_ours = any(line_formats.quantity(name, self._wanted) for name in names)
                if is_ours and (cells is apart or names[0] in _COUNTERS):
                    self._headers[len(names)] = names
                    return ""
        return None

    def _delimited_row(self, line: str) -> str | None:
        """Rewrite a row with separators, which may have empty cells and words."""
        mark = next((each for each in "│|;\t," if each in line), None)
        cells = [cell.strip() for cell in _BORDER.sub("", line).split(mark)] if mark else []
        if not (header := self._headers.get(len(cells))):
            return None
        cells = [cell.replace(",", ".") for cell in cells] if mark == ";" else cells
        fields = {n: c for n, c in zip(header, cells, strict=True) if _CELL.fullmatch(c)}
        if not fields.keys() & _COUNTERS.keys() or any(" " in cell for cell in fields.values()):
            return None
        return " ".join(f"{_COUNTERS.get(name, name)}: {cell}" for name, cell in fields.items())

    def _row(self, line: str) -> str | None:
        before, _, after = line.partition(": ")
        line, bar = (before, after) if "%" in after[:5] else (line, "")
        cells = _RULES.sub(" ", line.replace("No log", "-")).replace("*", "").split()
        if not (header := self._headers.get(len(cells))):
            return None
        # A row may begin with a label, such as `all` under `Class`.
        has_label = len(header) > 2 and not (header[0] in _COUNTERS or "loss" in cells[0].lower())
        if not all(map(_CELL.fullmatch, cells[has_label:])):
            return None
        fields = zip(header, cells, strict=True)
        return " ".join([*(f"{_COUNTERS.get(n, n)}: {cell}" for n, cell in fields), "|", bar])


def _is_name(cell: str) -> bool:
    """Whether the cell could be a column's name. `loss 0.5` and `loss nan` could not."""
    return bool(_NAME.fullmatch(cell)) and not any(map(_CELL.fullmatch, re.split("[ :]+", cell)))


def spell_out_round(line: str, metric: str, quantity: str) -> str | None:
    """Rewrite a boosting round as a plain line. The last data set counts as validation."""
    if cat := _CATBOOST.match(line):
        held_out = f" val_loss: {cat[3]}" if cat[3] else ""
        return f"step: {cat[1]} loss: {cat[2]}{held_out}"
    if not ((index := _ROUND.match(line)) and (scores := list(_SCORE.finditer(line)))):
        return None
    sets = list(dict.fromkeys(score["part"] or score["set"] for score in scores))
    last = [name for name in sets if not name.lower().startswith("train")][-1:]
    prefixes = {sets[0]: ""} | dict.fromkeys(last, "val_")
    fields: dict[str, str] = {}
    for score in scores:
        name, data = score["name"].lower(), score["part"] or score["set"]
        if line_formats.words(f"{data}_{name}") == line_formats.words(metric):
            fields[metric] = score["value"]
        if (prefix := prefixes.get(data)) is not None:
            fields.setdefault(
                prefix + (quantity if name.endswith(f"_{quantity}") else name), score["value"]
            )
            if _OBJECTIVE.search(name):
                fields.setdefault(f"{prefix}loss", score["value"])
    return " ".join([f"step: {index[1]}", *(f"{name}: {value}" for name, value in fields.items())])

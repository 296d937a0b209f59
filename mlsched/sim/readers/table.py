"""Reading tables as people save them, with errors named by line, and interpolating in them."""

import csv
import gzip
import io
import re
import zlib
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from mlsched.errors import BadInput
from mlsched.model import values, wording
from mlsched.sim.readers import cells
from mlsched.spec.documents import decode

MAX_BYTES = 256 * 1024 * 1024
SEPARATORS = ",;\t|"
#: The header must be among the first so many lines that are not blank.
HEAD_LINES = 20
T = TypeVar("T")


def read_text(path: Path, max_bytes: int = 0) -> str:
    max_bytes = max_bytes or MAX_BYTES
    try:
        with path.open("rb") as file:
            data = b"" if path.stat().st_size > max_bytes else file.read(max_bytes + 1)
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(max_bytes + 1)
        if max(len(data), path.stat().st_size) > max_bytes:
            raise BadInput(f"{path}: larger than the limit of {max_bytes >> 20}M")
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    text = decode(path, data)
    if "\0" in text:
        raise BadInput(f"{path}: not a text file; save it as CSV")
    return text


def fold(name: str) -> str:
    """Normalise a name, so that `Num GPU`, `num-gpu` and `NumGpu` are equal."""
    return re.sub(r"[\W_]+", "", name.lower())


def split(text: str, separator: str) -> Iterator[list[str]]:
    # Slurm does not quote, so there a quotation mark is part of a name.
    plain = separator == "|" and '"|"' not in text[:10_000]
    return csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=separator != "\t",
        quoting=csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL,
    )


def head(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """The first lines, each with its number and split by each separator in it."""
    lines = text[:200_000].split("\n")
    filled = [(n, line) for n, line in enumerate(lines, 1) if line.strip(SEPARATORS + ' "')]
    for line_number, line in filled[:HEAD_LINES]:
        for separator in SEPARATORS:
            with suppress(csv.Error):
                if separator in line:
                    yield line_number, separator, next(split(line, separator))


class Row:
    def __init__(self, table: "Table", line: int, content: list[str]) -> None:
        self._table, self.line, self.cells = table, line, content

    def fail(self, problem: str) -> BadInput:
        return BadInput(f"{self._table.path}: line {self.line}: {problem}")

    def text(self, *columns: str) -> str:
        """The text of the first of these columns that this row fills, or an empty string."""
        for column in columns:
            index = self._table.index(column)
            if (
                index is not None
                and index < len(self.cells)
                and (text := self.cells[index].strip())
            ):
                return text
        return ""

    def parse(self, column: str, parser: Callable[[str], T]) -> T:
        if not (text := self.text(column)):
            raise self.fail(f"{column} is empty")
        try:
            return parser(text)
        except (ValueError, OverflowError) as error:
            raise self.fail(f"{column} is {wording.excerpt(text)}: {error}") from None

    def number(self, column: str, low: float = 0, high: float = 1e12) -> float:
        check = values.between(low, high)
        return self.parse(column, lambda text: check(cells.number(text, self._table.style)))

    def seconds(self, column: str) -> float:
        return self.number(column, 0, values.MAX_SECONDS)

    def whole(self, column: str, low: int = 0, high: int = 10**12) -> int:
        check = values.whole(low, high)
        return self.parse(column, lambda text: check(cells.number(text, self._table.style)))

    def moment(self, column: str) -> float:
        check = values.between(0, 1e11)
        return self.parse(column, lambda text: check(cells.moment(text, self._table.style)))

    def date(self, column: str) -> float:
        check = values.between(0, 1e11)
        return self.parse(column, lambda text: check(cells.date(text, self._table.style)))


class Table:
    def __init__(self, path: Path, text: str, separator: str, names: list[str], skip: int) -> None:
        self.path, self.style = path, cells.style_of(text, separator)
        #: For a file without quoting: the column whose text may itself contain a `|`.
        self.unquoted_column: str | None = None
        #: If it is set, a row of the wrong shape goes to it, and does not end the reading.
        self.on_bad_row: Callable[[BadInput], object] | None = None
        self._text, self._skip = text, skip
        self._names = [fold(name) for name in names]
        self._indices: dict[str, int | None] = {}

    @classmethod
    def find(cls, path: Path, text: str, columns: Collection[str]) -> "Table | None":
        """The table whose header has all these columns, if the file holds one."""
        for line, separator, names in head(text):
            if {fold(column) for column in columns} <= set(map(fold, names)):
                return cls(path, text, separator, names, line)
        return None

    @classmethod
    def open(cls, path: Path, columns: Collection[str]) -> "Table":
        if table := cls.find(path, read_text(path), columns):
            return table
        raise BadInput(f"{path}: expected a header with the columns {', '.join(columns)}")

    def index(self, column: str) -> int | None:
        if column not in self._indices:
            if self._names.count(name := fold(column)) > 1:
                raise BadInput(
                    f"{self.path}: line {self._skip}: the column {column} is there twice"
                )
            self._indices[column] = self._names.index(name) if name in self._names else None
        return self._indices[column]

    def has(self, column: str) -> bool:
        return self.index(column) is not None

    def __iter__(self) -> Iterator[Row]:
        body = "".join(self._text.split("\n", self._skip)[self._skip :])
        reader, line = split(body, self.style.separator), self._skip + 1
        start: Row | None = None
        try:
            for content in reader:
                row = Row(self, line, content)
                line = self._skip + 1 + reader.line_num  # type: ignore[attr-defined]
                if start and self._continues(start.cells, content):
                    start.cells[-1:] = [f"{start.cells[-1]} {''.join(content[:1])}", *content[1:]]
                    row, start = start, None
                elif start:
                    self._reject(start)
                    start = None
                if not self._is_data(row.cells):
                    continue
                if not self._rejoin(row.cells):
                    start = row
                elif "".join(row.cells[len(self._names) :]).strip():
                    self._reject(row)
                elif row.cells[0].strip(" :").lower() in ("total", "totals", "sum"):
                    raise row.fail("this looks like a row of totals; remove it")
                else:
                    yield row
            if start:
                self._reject(start)
        except csv.Error as error:
            raise BadInput(f"{self.path}: line {line}: {error}") from None

    def _reject(self, row: Row) -> None:
        error = row.fail(f"{len(row.cells)} cells, and {len(self._names)} columns")
        if not self.on_bad_row:
            raise error
        self.on_bad_row(error)

    def _continues(self, start: list[str], content: list[str]) -> bool:
        """Whether a line is the rest of a short row, which a line break in a cell has split."""
        return len(start) > 1 and len(start) + len(content) - 1 <= len(self._names)

    def _rejoin(self, content: list[str]) -> bool:
        """Rejoin a cell that a `|` in it has split. Returns False for a row that is too short."""
        if not self.unquoted_column or self.style.separator != "|":
            return True
        excess, index = len(content) - len(self._names), self.index(self.unquoted_column)
        if excess > 0 and index is not None and "".join(content[-excess:]).strip():
            content[index : index + excess + 1] = ["|".join(content[index : index + excess + 1])]
        return len(content) >= len(self._names) - (not self._names[-1])

    def _is_data(self, content: list[str]) -> bool:
        """False for a blank row, a rule, a comment or a repeated header."""
        if not "".join(content).strip("- \t\u00a0"):
            return False
        first = content[0].strip()
        if first.startswith("#") and not "".join(content[len(self._names) - 1 :]).strip():
            return False
        return fold(first) != self._names[0] or list(map(fold, content)) != self._names


def between(
    knots: Sequence[float], at: float, value: Callable[[int], Sequence[float]]
) -> list[float]:
    """Interpolate linearly between the sorted `knots` around `at`, and hold level beyond them.

    `value` gives the figures at the knot with that index.
    """
    above = min(bisect_left(knots, at), len(knots) - 1)
    if above == 0 or knots[above] <= at:
        return list(value(above))
    share = (at - knots[above - 1]) / (knots[above] - knots[above - 1])
    pairs = zip(value(above - 1), value(above), strict=True)
    return [low + share * (high - low) for low, high in pairs]

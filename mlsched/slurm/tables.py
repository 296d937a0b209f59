"""The format strings of `squeue` and `sinfo`: `%.18i %9P`, and `JobID:.18,Partition:9`."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from mlsched.errors import BadInput
from mlsched.slurm import hostlist

T = TypeVar("T")
_USUAL_WIDTH = 20


class Field(NamedTuple, Generic[T]):
    #: Its letter and its long names, between spaces.
    names: str
    header: str
    value: Callable[[T], object]
    #: What to sort by, if not the value.
    order: Callable[[T], Any] | None = None


class Table(Generic[T]):
    def __init__(self, fields: Iterable[Field[T]]) -> None:
        self._fields = {name: field for field in fields for name in field.names.split()}
        self.columns: list[Field[T]] = []
        self._template = ""

    def field(self, name: str) -> Field[T]:
        if not (field := self._fields.get(name if len(name) == 1 else name.lower())):
            raise BadInput(f"Invalid format specification: {name}")
        return field

    def _add(self, name: str, is_right: bool, width: int, suffix: str) -> None:
        self.columns.append(self.field(name))
        self._template += f"%{'' if is_right else '-'}{width}.{width}s" if width else "%s"
        self._template += suffix.replace("%", "%%")

    def use_letters(self, text: str) -> None:
        if text == "%all":
            text = "|".join(f"%{name}" for name in self._fields if len(name) == 1)
        self._template, *parts = text.split("%")
        for part in filter(None, parts):
            match = re.fullmatch(r"([.-]?)([0-9]{0,4})(.?)(.*)", part, re.DOTALL)
            assert match
            self._add(match[3], match[1] == ".", int(match[2] or 0), match[4])

    def use_names(self, text: str) -> None:
        for part in filter(None, text.split(",")):
            name, has_form, form = part.partition(":")
            match = re.fullmatch(r"(\.?)([0-9]{0,4})(.*)", form, re.DOTALL)
            assert match
            width = int(match[2] or 0) if has_form else _USUAL_WIDTH
            self._add(name.strip(), bool(match[1]), width, match[3])

    def sort(self, rows: list[T], text: str) -> None:
        for sign, letter in reversed(re.findall(r"([+-]?)([A-Za-z])", text)):
            field = self.field(letter)
            rows.sort(key=field.order or _natural(field.value), reverse=sign == "-")

    def lines(
        self, rows: Sequence[T], has_header: bool, kinds: Sequence[object] = (), alike: str = ""
    ) -> list[str]:
        """Rows of one of the `kinds` agree in the fields whose letters are in `alike`."""
        examples, shared = dict(zip(kinds, rows, strict=False)), list(map(self.field, alike))

        def column(field: Field[T]) -> Iterable[object]:
            if field not in shared:
                return map(field.value, rows)
            return map({kind: field.value(row) for kind, row in examples.items()}.get, kinds)

        header = [tuple(field.header for field in self.columns)] * has_header
        cells = zip(*map(column, self.columns), strict=True)
        return [self._template % each for each in (*header, *cells)]


def _natural(value: Callable[[T], object]) -> Callable[[T], Any]:
    return lambda row: hostlist.natural_order(str(value(row)))

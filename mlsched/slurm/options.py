"""Command lines as Slurm reads them: getopt's rules, abbreviations included."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from mlsched.errors import BadInput

T = TypeVar("T")
#: Of each group only one may be given, and a later source overrides the others.
_RIVALS = ({"mem", "mem-per-cpu", "mem-per-gpu"}, {"requeue", "no-requeue"})


class UsageError(BadInput):
    """An option is unknown, or its value is malformed."""


class Given(NamedTuple):
    #: The long name, without its dashes.
    name: str
    value: str
    #: The option as it was written, and where if not on the command line: `job.sh, line 3: `.
    text: str
    place: str = ""

    def fail(self, problem: object) -> UsageError:
        return UsageError(f"{self.place}{self.text}: {problem}")


class Flags:
    """A command's options, declared as words such as `t/time=`, `nice?`, `H/hold` and `old>new`.

    With `=` an option needs a value, and with `?` it may have one joined to it.
    """

    def __init__(self, declared: str) -> None:
        self._takes: dict[str, str] = {}
        self._letters: dict[str, str] = {}
        self._synonyms = dict(word.split(">") for word in declared.split() if ">" in word)
        for word in (word for word in declared.split() if ">" not in word):
            letter, _, name = word.rstrip("=?").rpartition("/")
            self._takes[name], self._letters[letter] = word[-1] if word[-1] in "=?" else "", name

    def __iter__(self) -> Iterator[str]:
        return iter(self._takes)

    def describe(self, name: str) -> str:
        letter = next((f"-{k}, " for k, v in self._letters.items() if k and v == name), "")
        return f"{letter}--{name}" + {"=": "=VALUE", "?": "[=VALUE]", "": ""}[self._takes[name]]

    def parse(
        self, arguments: Sequence[str], place: str = "", *, mixed: bool = False
    ) -> tuple[list[Given], list[str]]:
        """Returns the options and the other words. Unless `mixed`, the first of those ends them."""
        found, others, words = list[Given](), list[str](), iter(arguments)
        for word in words:
            if word.startswith(("\u2013", "\u2014")):
                raise UsageError(f"{place}{word!r} begins with a dash; type -- in its place")
            if word.startswith("--") and word != "--":
                found.append(self._long(word, words, place))
            elif word.startswith("-") and word not in ("-", "--"):
                found += self._short(word, words, place)
            else:
                others += [word] * (word != "--")
                others += words if word == "--" or not mixed else ()
        return found, others

    def _long(self, word: str, words: Iterator[str], place: str) -> Given:
        typed, equals, value = word[2:].partition("=")
        folded = typed if typed in self._takes else typed.lower().replace("_", "-")
        name = self._synonyms.get(folded, folded)
        meant = [name] if name in self._takes else [n for n in self._takes if n.startswith(name)]
        if len(meant) > 1:
            raise UsageError(f"{place}option '--{typed}' is ambiguous: --{', --'.join(meant)}")
        if not meant:
            from difflib import get_close_matches

            close = get_close_matches(name, self._takes, n=1, cutoff=0.8)
            hint = f"; did you mean --{close[0]}?" if close else ""
            raise UsageError(f"{place}unrecognized option '--{typed}'{hint}")
        if equals and not self._takes[meant[0]]:
            raise UsageError(f"{place}option '--{meant[0]}' takes no value")
        return self._with_value(Given(meant[0], value, word, place), bool(equals), words)

    def _short(self, word: str, words: Iterator[str], place: str) -> Iterator[Given]:
        for position, letter in enumerate(word[1:], start=2):
            if not (name := self._letters.get(letter)):
                raise UsageError(f"{place}invalid option -- {letter!r}")
            if self._takes[name]:
                given = Given(name, word[position:].removeprefix("="), word, place)
                yield self._with_value(given, position < len(word), words)
                return
            yield Given(name, "", f"-{letter}", place)

    def _with_value(self, given: Given, is_joined: bool, words: Iterator[str]) -> Given:
        if is_joined or self._takes[given.name] != "=":
            return given
        if (value := next(words, None)) is None:
            raise given.fail("requires an argument")
        return given._replace(value=value, text=f"{given.text} {value}")


def from_variables(variables: Mapping[str, str], names: Mapping[str, str]) -> list[Given]:
    """The options that variables give. `names` has each variable's option."""
    return [
        Given(option, variables[name], f"{name}={variables[name]}")
        for name, option in names.items()
        if variables.get(name)
    ]


class Options:
    def __init__(self, *sources: Iterable[Given]) -> None:
        """Later sources override earlier ones."""
        self._given: dict[str, Given] = {}
        self._all = [list(source) for source in sources]
        for source in self._all:
            own = {each.name: each for each in source}
            for group in (group for group in _RIVALS if group & own.keys()):
                first, *others = (own[name] for name in own if name in group)
                if others:
                    raise others[0].fail(f"this and {first.text} are mutually exclusive")
                self._given = {name: e for name, e in self._given.items() if name not in group}
            self._given |= own

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def __getitem__(self, name: str) -> Given:
        return self._given[name]

    def __iter__(self) -> Iterator[Given]:
        return iter(self._given.values())

    def text(self, name: str, default: str = "") -> str:
        return self._given[name].value if name in self._given else default

    def get(self, name: str, parse: Callable[[str], T]) -> T | None:
        if (given := self._given.get(name)) is None:
            return None
        try:
            return parse(given.value)
        except ValueError as error:
            raise given.fail(error) from None

    def texts(self, name: str) -> list[str]:
        """Its value from each time that it is given, in the last source that has it."""
        found = ([each.value for each in source if each.name == name] for source in self._all[::-1])
        return next(filter(None, found), [])

    def listed(self, name: str) -> list[str]:
        """The items between the commas of those."""
        items = (item.strip() for text in self.texts(name) for item in text.split(","))
        return list(filter(None, items))

"""Finding the `#SBATCH` options of a script, as Slurm would."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from mlsched.errors import BadInput
from mlsched.spec.documents import read_text

#: A script reaches its node as one variable, and Linux allows those 128K.
MAX_BYTES = 100_000
_READ_BYTES = 1024 * 1024
SUFFIXES = (".sbatch", ".slurm")
_DIRECTIVE = re.compile(r"\s*#SBATCH\b(.*)", re.IGNORECASE)
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_LETTERS = {
    "J": "job-name",
    "t": "time",
    "c": "cpus-per-task",
    "n": "ntasks",
    "N": "nodes",
    "G": "gpus",
    "a": "array",
    "d": "dependency",
    "o": "output",
    "e": "error",
    "D": "chdir",
    "H": "hold",
    "p": "partition",
    "A": "account",
    "q": "qos",
    "C": "constraint",
    "w": "nodelist",
    "x": "exclude",
    "M": "clusters",
    "L": "licenses",
    "b": "begin",
}
_SYNONYMS = {"tasks-per-node": "ntasks-per-node", "tasks": "ntasks", "workdir": "chdir"}


class Directive(NamedTuple):
    line: int
    #: The long name, without its dashes.
    name: str
    value: str
    #: The option as it was written.
    text: str


class Script(NamedTuple):
    text: str
    directives: list[Directive]
    #: The directives after the first command, which Slurm ignores too.
    late: list[Directive]


def is_script(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            start = file.read(_READ_BYTES if path.is_file() else 0).replace(b"\0", b"")
    except OSError:
        return False
    return re.search(rb"(?i)(^|[\r\n\xbf\xfe\xff])[ \t]*#SBATCH\b", start) is not None


def read_script(path: Path, names: Collection[str]) -> Script:
    """Read a script and its directives. `names` are the options that may be abbreviated."""
    lines = read_text(path, _READ_BYTES).split("\n")
    if len("\n".join(lines).encode()) > MAX_BYTES:
        raise BadInput(f"{path}: expected a text of at most {MAX_BYTES:,} bytes")
    if binary := next((n for n, line in enumerate(lines, start=1) if "\0" in line), None):
        raise BadInput(f"{path}, line {binary}: a NUL character, which no script can have")
    first = next((number for number, line in enumerate(lines) if line.strip()), 0)
    if not lines[first].lstrip().startswith("#") and "".join(lines[first + 1 :]).startswith("#!"):
        raise BadInput(f"{path}, line {first + 1}: nothing may stand before the #! line")
    script, has_commands = Script("\n".join(lines[first:]).lstrip(), [], []), False
    for number, line in enumerate(lines[first:], start=first + 1):
        if not (match := _DIRECTIVE.match(line)):
            has_commands = has_commands or line.strip()[:1] not in ("", "#")
        elif has_commands:
            script.late.append(Directive(number, "", "", match[1].strip()))
        else:
            script.directives.extend(_options(path, number, match[1], names))
    if not has_commands:
        raise BadInput(f"{path}: the script has no command to run")
    return script


def _words(text: str) -> list[str]:
    words = []
    for word in _WORD.findall(re.sub(r"(--[\w-]+)\s*=\s*", r"\1=", text)):
        if word.startswith("#"):
            break
        words.append(_QUOTED.sub(lambda quoted: quoted[1] or quoted[2] or "", word))
    return words


def _options(path: Path, line: int, text: str, names: Collection[str]) -> Iterator[Directive]:
    words = _words(text)
    if dashed := next((word for word in words if word.startswith(("\u2013", "\u2014"))), None):
        raise BadInput(f"{path}, line {line}: {dashed!r} begins with a dash; type -- in its place")
    while words:
        word = words.pop(0)
        if word.lower() in ("hetjob", "packjob"):
            raise BadInput(f"{path}, line {line}: heterogeneous jobs are not supported")
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            name = _SYNONYMS.get(name := name.lower().replace("_", "-"), name)
            meant = [known for known in names if known.startswith(name)]
            name = meant[0] if len(meant) == 1 else name
        elif word.startswith("-") and len(word) > 1:
            name, value = _LETTERS.get(word[1], word[1]), word[2:].removeprefix("=")
        else:
            raise BadInput(f"{path}, line {line}: expected an option in place of {word!r}")
        if not value and words and not words[0].startswith("-"):
            value = words.pop(0)
            word += f" {value}"
        yield Directive(line, name, value, word)

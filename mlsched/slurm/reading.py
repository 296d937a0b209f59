"""A batch script's text, and the options on its `#SBATCH` and `#MLSCHED` lines."""

import re
from typing import BinaryIO, NamedTuple

from mlsched.errors import BadInput
from mlsched.slurm.options import Flags, Given, UsageError

#: Slurm's own limit.
MAX_BYTES = 4 * 1024 * 1024
SUFFIXES = (".sbatch", ".slurm")
_DIRECTIVE = re.compile(r"^[ \t]*#(SBATCH|MLSCHED)\b(.*)", re.IGNORECASE | re.MULTILINE)
_COMMAND = re.compile(r"^[ \t]*[^#\s]", re.MULTILINE)
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\\.|\S)+""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'|\\([ #"'])""")


class Script(NamedTuple):
    text: str
    #: The options for Slurm, and those for mlsched.
    directives: list[Given]
    own: list[Given]
    #: About the directives that do not count.
    notes: list[str]


def is_script(path: str) -> bool:
    if path.lower().endswith(SUFFIXES):
        return True
    try:
        with open(path, "rb") as file:
            start = file.read(MAX_BYTES if file.seekable() else 0).replace(b"\0", b"")
    except OSError:
        return False
    return re.search(rb"(?i)(^|[\r\n\xbf\xfe\xff])[ \t]*#(SBATCH|MLSCHED)\b", start) is not None


def read_text(file: BinaryIO, name: str) -> str:
    """A shell needs no encoding, so bytes that are not UTF-8 are passed on as they are."""
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise BadInput(f"{name}: larger than the limit of {MAX_BYTES >> 20}M")
    if b"\0" in data:
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise BadInput(f"{name}, line {line}: a NUL character; save the script as UTF-8")
    text = data.decode("utf-8-sig", errors="surrogateescape")
    return re.sub(r"\r\n?", "\n", text) if "\r" in text.partition("\n")[0] else text


def read_file(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return read_text(file, path)
    except OSError as error:
        raise BadInput(f"Unable to open file {path}: {error.strerror}") from None


def parse(text: str, name: str, slurms: Flags, ours: Flags, *, is_exact: bool) -> Script:
    """Slurm takes an indented or lower-case directive for a comment, and so does `is_exact`."""
    body = text.lstrip()
    if not body:
        raise BadInput("Batch script is empty!")
    if not body.startswith("#") and body.partition("\n")[2].lstrip().startswith("#!"):
        raise BadInput(f"{name}: nothing may stand before the #! line")
    if is_exact and not body.startswith("#!"):
        raise BadInput("This does not look like a batch script. Its first line must start with #!")
    if not ((command := _COMMAND.search(text)) or is_exact):
        raise BadInput(f"{name}: the script has no command to run")
    script, number, counted_to = Script(body, [], [], []), 1, 0
    for match in _DIRECTIVE.finditer(text):
        number, counted_to = number + text.count("\n", counted_to, match.start()), match.start()
        place, is_ours = f"{name}, line {number}: ", match[1].upper() == "MLSCHED"
        if command and match.start() > command.start():
            script.notes.append(f"{place}ignored, as it follows a command: {match[2].strip()}")
        elif is_exact and not (is_ours or match[0].startswith("#SBATCH")):
            script.notes.append(f"{place}ignored, as it does not begin with #SBATCH")
        else:
            found = _options(match[2], ours if is_ours else slurms, place)
            (script.own if is_ours else script.directives).extend(found)
    return script


def _options(text: str, flags: Flags, place: str) -> list[Given]:
    words = []
    for word in _WORD.findall(re.sub(r"((?:^|\s)--[\w-]+)\s+=\s*", r"\1=", text)):
        if word.startswith("#"):
            break
        words.append(_QUOTED.sub(lambda quoted: "".join(filter(None, quoted.groups())), word))
    found, others = flags.parse(words, place)
    if others and others[0].lower() in ("hetjob", "packjob", ":"):
        raise UsageError(f"{place}heterogeneous jobs are not supported")
    if others:
        raise UsageError(f"{place}expected an option in place of {others[0]!r}")
    return found

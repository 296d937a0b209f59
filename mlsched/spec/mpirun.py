"""The command of an MPI job: the program alone, or with `mpirun` and its options in front."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mlsched.errors import BadInput
from mlsched.model import values, wording
from mlsched.spec.graph import MAX_TASKS

_LAUNCHER = re.compile(r"(.*/)?(mpirun|mpiexec|orterun)([.-][\w.]+)?")
#: Options, without their dashes, and how many arguments each takes.
_PASSED = {"mca": 2, "tag-output": 0, "timestamp-output": 0, "prepend-rank": 0, "l": 0, "q": 0}
_VARIABLES = {"x": 1, "genv": 2, "env": 2}
_RANKS = {"np": 1, "n": 1, "c": 1}
#: These say where ranks run, which the scheduler decides.
_DROPPED = {
    **dict.fromkeys(("allow-run-as-root", "oversubscribe", "use-hwthread-cpus"), 0),
    **dict.fromkeys(("bind-to", "map-by", "rank-by", "ppn", "N", "npernode"), 1),
    **dict.fromkeys(("H", "host", "hosts", "hostfile", "machinefile", "f"), 1),
}
_ARITY = _PASSED | _VARIABLES | _RANKS | _DROPPED


class Command(NamedTuple):
    launcher: list[str]
    program: Sequence[str]
    ranks: int | None
    variables: dict[str, str]


def parse(words: Sequence[str]) -> Command:
    if not _LAUNCHER.fullmatch(words[0]):
        return Command(["mpirun"], words, None, {})
    launcher, ranks, variables, position = [words[0]], None, dict[str, str](), 1
    while position < len(words) and (word := words[position]).startswith("-"):
        position += 1
        if not (name := word.lstrip("-")):
            break
        if name not in _ARITY:
            raise BadInput(
                f"--launcher mpi does not know the option {wording.excerpt(word)} of {words[0]}; "
                "leave it out, or set its variable with --env"
            )
        arguments = words[position : (position := position + _ARITY[name])]
        if name in _PASSED:
            launcher += [word, *arguments]
        elif name in _VARIABLES:
            key, equals, value = "=".join(arguments).partition("=")
            variables |= {key: value} if equals else {}
        elif name in _RANKS:
            try:
                ranks = values.whole(1, MAX_TASKS)("".join(arguments))
            except ValueError as error:
                raise BadInput(f"{word} of {words[0]}: {error}") from None
    if position >= len(words) or ":" in words[position:]:
        raise BadInput(f"--launcher mpi needs one program after {words[0]} and its options")
    return Command(launcher, words[position:], ranks, variables)

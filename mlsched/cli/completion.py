"""Shell completion. The scripts only ask `mlsched __complete`, so they never go out of date."""

import argparse
import re
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from typing import NoReturn

from mlsched.cli.main import COMMANDS
from mlsched.cli.parser import Parser
from mlsched.errors import MlschedError

_SCRIPTS = {
    "bash": """_mlsched() {
    mapfile -t COMPREPLY < <(mlsched __complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _mlsched mlsched""",
    "zsh": """_mlsched() {
    local -a found
    found=(${(f)"$(mlsched __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( ${#found} )); then compadd -a found; else _files; fi
}
(( $+functions[compdef] )) || { autoload -U compinit && compinit; }
compdef _mlsched mlsched""",
    "fish": """function __mlsched_complete
    set -l current (commandline -ct)
    set -l found (mlsched __complete (commandline -opc)[2..] "$current" 2>/dev/null)
    if set -q found[1]; printf '%s\\n' $found; else; __fish_complete_path "$current"; end
end
complete -c mlsched -f -a '(__mlsched_complete)'""",
}


def completion(parser: Parser) -> None:
    parser.add_argument("shell", choices=_SCRIPTS)
    print(_SCRIPTS[parser.read(url=False, json=False).shell])


class _Declared(Exception):
    pass


class _Probe(Parser):
    """Lets a command declare its arguments, and stops it there."""

    def parse_known_intermixed_args(self, *_: object, **__: object) -> NoReturn:
        raise _Declared

    def actions(self) -> list[argparse.Action]:
        return self._actions


def complete(words: list[str]) -> None:
    """Print what the last word could become. With nothing, the shell offers files."""
    *before, partial = words or [""]
    if len(before) > 1 and "=" in (before[-1], partial):  # bash splits `--stop=con` in three
        before, partial = (before, "") if partial == "=" else (before[:-1], partial)
    with suppress(MlschedError):
        for word in _candidates(before, partial):
            if word.startswith(partial):
                print(word)


def _candidates(before: list[str], partial: str) -> Iterable[str]:
    if before in ([], ["help"]):
        return COMMANDS
    if before[0] not in COMMANDS or "--" in before:
        return ()
    probe = _Probe(name := before[0], COMMANDS[name][1], [])
    with suppress(_Declared):
        getattr(import_module(f"mlsched.cli.{COMMANDS[name][0]}"), name)(probe)
    flags = {flag: action for action in probe.actions() for flag in action.option_strings}
    if (action := flags.get(before[-1])) and action.nargs != 0:
        return _values(action)
    if partial.startswith("-"):
        return [flag for flag in flags if flag.startswith("--")]
    given = sum(
        not (word.startswith("-") or (last in flags and flags[last].nargs != 0))
        for last, word in pairwise(before)
    )
    places = [action for action in probe.actions() if not action.option_strings]
    rest = places[given:] or [action for action in places[-1:] if action.nargs in ("+", "*")]
    return _values(rest[0]) if rest else ()


def _values(action: argparse.Action) -> Iterable[str]:
    shown = str(action.metavar)
    if action.choices or re.fullmatch(r"[a-z]+(\|[a-z]+)+", shown):
        return action.choices or shown.split("|")
    if shown not in ("ID", "NODE"):
        return ()
    from mlsched.client.session import Session
    from mlsched.model import ids

    session = Session(None)
    if shown == "NODE":
        return session.overview().nodes
    own = [job.id for job in session.jobs(everything=True, latest=1000) if job.user == session.user]
    return dict.fromkeys([*map(ids.array_of, own), *own[-200:]])

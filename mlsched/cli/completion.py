"""Shell completion, through argcomplete."""

import argparse
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn

import argcomplete

from mlsched.api.session import Session
from mlsched.cli.parser import Parser, run_command
from mlsched.errors import MlschedError
from mlsched.model import ids
from mlsched.registry import COMMANDS


def completion(parser: Parser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell to set up")
    if (shell := parser.read(url=False, json=False).shell) == "zsh":
        print("(( $+functions[compdef] )) || { autoload -U compinit && compinit; }")
    print(argcomplete.shellcode(["mlsched"], shell=shell))


class _Declared(Exception):
    pass


class _Probe(Parser):
    """A parser that lets a command declare its arguments, and then stops the command."""

    def parse_known_intermixed_args(self, *_: object, **__: object) -> NoReturn:
        raise _Declared


def complete() -> None:
    """Answer the shell, and exit."""
    top = argparse.ArgumentParser("mlsched")
    commands, typed = top.add_subparsers(), os.environ["COMP_LINE"].split()[1:2]
    for name, (module, summary) in COMMANDS.items():
        probe = _Probe(name, summary, [])
        if [name] == typed:
            with suppress(_Declared):
                run_command(probe, module)
        commands.add_parser(name, help=summary, parents=[probe], add_help=False)
    values: Any = _values
    argcomplete.autocomplete(top, always_complete_options=False, default_completer=values)


def _values(action: argparse.Action, **context: Any) -> Iterable[str]:
    if re.fullmatch(r"[a-z]+(\|[a-z]+)+", shown := str(action.metavar)):
        return shown.split("|")
    with suppress(MlschedError):
        if shown == "NODE":
            return list(Session(None).overview().nodes)
        if shown == "ID":
            jobs = (session := Session(None)).jobs(everything=True, latest=1000)
            own = [job.id for job in jobs if job.user == session.user]
            return list(dict.fromkeys([*map(ids.array_of, own), *own[-200:]]))
    return argcomplete.FilesCompleter()(**context)

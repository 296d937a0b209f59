"""Reading what `submit` and `run` are asked for: flags, and a command, job file or batch script."""

import argparse
import os
import shlex
from typing import Any, NamedTuple

from mlsched.api.request import Request, prepare
from mlsched.api.session import Session
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import say, shorten
from mlsched.errors import BadInput
from mlsched.spec.options import OPTIONS, REPEATED, flag, merge_options

_SCRIPT_SUFFIXES = (".sh", ".sbatch", ".slurm")
_FLAG_HINTS = {
    "--gres": "--gpus",
    "--dependency": "--after",
    "--job-name": "--name",
    "--cpus-per-task": "--cpus",
    "--nodes": "--workers",
    "--container-image": "--image",
    "--volume": "--mount",
    "--chdir": "--cwd",
    "--pty": "`mlsched run --pty`",
}


class Asked(NamedTuple):
    arguments: argparse.Namespace
    session: Session
    request: Request


def add_option(parser: Parser, name: str) -> None:
    option = OPTIONS[name]
    text = option.help.replace("%", "%%")
    if option.metavar is None:
        parser.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
    else:
        action = "append" if name in REPEATED else "store"
        parser.add_argument(flag(name), action=action, metavar=option.metavar, help=text)


def read_request(parser: Parser) -> Asked:
    """Parse the arguments, and check all that needs no cluster before connecting."""
    arguments, command = _read_arguments(parser)
    options = {name: given for name in OPTIONS if (given := getattr(arguments, name)) is not None}
    fields: dict[str, Any] = {}
    words = arguments.words
    if getattr(arguments, "pty", False):
        from mlsched.attach.stdio import terminal_size

        fields["pty"] = terminal_size()
        command = command or (None if words else [os.environ.get("SHELL", "bash")])
    if words and _is_job_file(words):
        from pathlib import Path  # slow to import, and a plain command has no need of it

        from mlsched.spec.documents import read_job_file

        from_file, file_options = read_job_file(Path(words[0]))
        command, options = command or from_file, merge_options(file_options, options)
        if not command and "tasks" not in options:
            raise BadInput(f"{words[0]}: no `command` to run")
    elif words:
        from mlsched.slurm.reading import is_script

        if not is_script(words[0]):
            raise BadInput(
                "a job file ends in .toml or .yaml, a batch script has #SBATCH lines, and a "
                f"command goes after --, as in: {parser.prog} -- {shorten(shlex.join(words), 80)}"
            )
        return _script_request(arguments, [*words, *(command or ())], options)
    elif command and command[0].endswith(_SCRIPT_SUFFIXES):
        from mlsched.slurm.reading import is_script

        if is_script(command[0]):
            say(f"{command[0]}: after -- it is a plain command; drop that to use its #SBATCH lines")
    request = prepare(command, options, **fields)
    return Asked(arguments, Session(arguments.url), request)


def _read_arguments(parser: Parser) -> tuple[argparse.Namespace, Any]:
    parser.usage = f"{parser.prog} [options] -- COMMAND...\n       {parser.prog} [options] FILE"
    parser.add_argument(
        "words", nargs="*", metavar="FILE", help="a job file, or a Slurm script and its arguments"
    )
    for name in OPTIONS:
        add_option(parser, name)
    command, parser.flag_hints = None, _FLAG_HINTS
    if "--" in parser.arguments:
        split = parser.arguments.index("--")
        parser.arguments, command = parser.arguments[:split], parser.arguments[split + 1 :]
    try:
        return parser.read(), command
    except BadInput as error:
        if command is None and str(error).startswith("unknown option"):
            raise BadInput(f"{error} (a command goes after --)") from None
        raise


def _is_job_file(words: list[str]) -> bool:
    from mlsched.spec.documents import SUFFIXES

    return len(words) == 1 and words[0].lower().endswith(SUFFIXES)


def _script_request(
    arguments: argparse.Namespace, command: list[str], options: dict[str, Any]
) -> Asked:
    from mlsched.slurm import flags, own_options, reading
    from mlsched.slurm.options import Options
    from mlsched.slurm.translating import make_request

    if getattr(arguments, "pty", False):
        raise BadInput("--pty is for a command, and not for a batch script")
    text, known = reading.read_file(command[0]), (flags.flags_of("sbatch"), own_options.flags())
    script = reading.parse(text, command[0], *known, is_exact=False)
    options = merge_options(own_options.of_lines(script.own), options)
    session, directives = Session(arguments.url), Options(script.directives)
    request, notes = make_request(session, "submit", directives, command, script.text, options)
    for note in (*notes, *script.notes):
        say(note)
    return Asked(arguments, session, request)

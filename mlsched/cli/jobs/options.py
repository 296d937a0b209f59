"""Reading what `submit` and `run` are asked for: flags, and a command, job file or batch script."""

import argparse
import os
import shlex
from typing import Any, NamedTuple

from msgspec.structs import replace

from mlsched.api.request import Request, prepare
from mlsched.api.session import Session
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import say, shorten
from mlsched.errors import BadInput
from mlsched.model import ids, values
from mlsched.spec.options import OPTIONS, flag

_REPEATED = ("env", "require", "after", "sweep", "mount")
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
        action = "append" if name in _REPEATED else "store"
        parser.add_argument(flag(name), action=action, metavar=option.metavar, help=text)


def read_request(parser: Parser) -> Asked:
    """Parse the arguments, and check all that needs no cluster before connecting."""
    arguments, command = _read_arguments(parser)
    options = {name: given for name in OPTIONS if (given := getattr(arguments, name)) is not None}
    fields: dict[str, Any] = {}
    words, singleton = arguments.words, False
    if getattr(arguments, "pty", False):
        from mlsched.cli.jobs import pty

        fields["pty"] = pty.size()
        command = command or (None if words else [os.environ.get("SHELL", "bash")])
    if words or (command and command[0].endswith(_SCRIPT_SUFFIXES)):
        from pathlib import Path  # slow to import, and a plain command has no need of it
    if words and _is_job_file(words):
        from mlsched.spec.documents import read_job_file

        from_file, file_options = read_job_file(Path(words[0]))
        command, options = command or from_file, _merge(file_options, options)
        if not command and "tasks" not in options:
            raise BadInput(f"{words[0]}: no `command` to run")
    elif words:
        from mlsched.slurm.reading import is_script
        from mlsched.slurm.translating import translate

        if not is_script(Path(words[0])):
            raise BadInput(
                "a job file ends in .toml or .yaml, a batch script has #SBATCH lines, and a "
                f"command goes after --, as in: {parser.prog} -- {shorten(shlex.join(words), 80)}"
            )
        script_options, script_fields, singleton, notes = translate(Path(words[0]))
        fields |= script_fields
        overridden = {f"{name}_per_task": None for name in ("cpus", "gpus") if name in options}
        fields["script"] = replace(fields["script"], **overridden)
        command, options = [*words, *(command or ())], _merge(script_options, options)
        for note in notes:
            say(f"{words[0]}: {note}")
    elif command and command[0].endswith(_SCRIPT_SUFFIXES):
        from mlsched.slurm.reading import is_script

        if is_script(Path(command[0])):
            say(f"{command[0]}: after -- it is a plain command; drop that to use its #SBATCH lines")
    request = prepare(command, options, **fields)
    session = Session(arguments.url)
    return Asked(arguments, session, _after_namesakes(session, request) if singleton else request)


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


def _merge(from_file: dict[str, Any], from_flags: dict[str, Any]) -> dict[str, Any]:
    """Merge options, with flags winning. Variables and labels from both sources are kept."""
    merged = from_file | from_flags
    for name in ("env", "require"):
        if name in from_file and name in from_flags:
            earlier = [f"{key}={value}" for key, value in values.pairs(from_file[name]).items()]
            merged[name] = earlier + from_flags[name]
    return merged


def _after_namesakes(session: Session, request: Request) -> Request:
    """Make the job wait for the user's other jobs of that name, as Slurm's `singleton` does."""
    spec = request.spec
    namesakes = dict.fromkeys(
        ids.array_of(job.id)
        for job in session.jobs(everything=False)
        if (job.user, job.spec.name) == (session.user, spec.name) and not job.state.finished
    )
    latest = list(namesakes)[-100:]  # each of them waits for those before it
    conditions: dict[str, Any] = dict.fromkeys(latest, "any") | spec.conditions
    return request._replace(spec=replace(spec, after=(*spec.after, *latest), conditions=conditions))

"""What Slurm's commands share: reading their arguments, finding the cluster, and printing."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

from mlsched.api.display import printable
from mlsched.api.session import Session
from mlsched.attach import node_socket
from mlsched.runtime.reporting import CONTROL_VARIABLE
from mlsched.slurm.options import Flags, Given, Options

#: The release of Slurm that the commands are compared with.
VERSION = "22.05.8"
#: The options of every command that only reads.
COMMON = "help usage V/version v/verbose M/clusters= cluster>clusters local federation"


def say(command: str, message: str) -> None:
    with suppress(OSError):
        print(f"{command}: {printable(message)}", file=sys.stderr, flush=True)


def print_lines(lines: Iterable[str]) -> None:
    if not "".join(lines := list(lines)).isprintable():
        lines = list(map(printable, lines))
    if text := "\n".join(lines):
        sys.stdout.buffer.write(f"{text}\n".encode())


def answers_itself(command: str, given: Iterable[Given], shown: Flags, rest: str = "") -> bool:
    """Print the help or the version, if that is what is asked."""
    names = {each.name for each in given}
    if "version" in names:
        print(f"slurm-mlsched {VERSION}")
    elif names & {"help", "usage"}:
        print(f"Usage: {command} [OPTIONS] {rest}".rstrip())
        print(f"This is mlsched's {command}. Its options mean what they do in Slurm's manual.\n")
        print(*(f"  {shown.describe(name)}" for name in sorted(shown)), sep="\n")
    return bool(names & {"version", "help", "usage"})


def read_arguments(
    command: str,
    arguments: Sequence[str],
    flags: Flags,
    rest: str = "",
    first: Iterable[Given] = (),
) -> tuple[Options, list[str]] | None:
    """The options and the other words. None if there is nothing more to do."""
    given, words = flags.parse(arguments, mixed=True)
    return None if answers_itself(command, given, flags, rest) else (Options(first, given), words)


def control_folder() -> str | None:
    """Inside a job: the folder through which it reaches its node."""
    control = os.environ.get(CONTROL_VARIABLE)
    return control if control and os.path.exists(f"{control}/{node_socket.NAME}") else None


def connect() -> Session:
    if not (control := control_folder()):
        return Session(None)
    from mlsched.api.inside import JobSession

    # A job that this one submits gets commands of its own.
    paths = os.environ.get("PATH", os.defpath).split(os.pathsep)
    os.environ["PATH"] = os.pathsep.join(path for path in paths if path != control)
    return JobSession(control, os.environ["MLSCHED_JOB_ID"])

"""Finding the command, and turning its errors into one line and an exit status."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import mlsched
from mlsched.cli.parser import Parser, run_command
from mlsched.cli.terminal import discard_output, say
from mlsched.errors import BadInput, MlschedError
from mlsched.model.values import suggest
from mlsched.registry import COMMANDS


def _usage() -> str:
    lines = [f"  {name:<14} {summary}" for name, (_, summary) in COMMANDS.items()]
    return "\n".join(
        [
            "usage: mlsched COMMAND [options]",
            "",
            *lines,
            "",
            "`mlsched COMMAND --help` lists a command's options.",
        ]
    )


def _dispatch(arguments: list[str]) -> int:
    leading: list[str] = []  # --url and --json may stand before the command too
    while arguments and arguments[0].startswith(("--url", "--json")):
        count = 2 if arguments[0] == "--url" else 1
        leading, arguments = leading + arguments[:count], arguments[count:]
    if len(arguments) == 2 and arguments[0] == "help":
        arguments = [arguments[1], "--help"]
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help", "help", "--version"):
        print(f"mlsched {mlsched.__version__}" if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        raise BadInput(f"unknown command {name!r}; {suggest(name, COMMANDS)}")
    return run_command(Parser(name, COMMANDS[name][1], leading + arguments[1:]), COMMANDS[name][0])


def _hide_password() -> None:
    """Re-execute with `--url` moved to the environment, as anyone can read arguments."""
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    for position, word in enumerate(own):
        flag, equals, url = word.partition("=")
        url = url if equals else "".join(own[position + 1 : position + 2])
        if flag == "--url" and ("@" in url or "password" in url):
            start = len(sys.orig_argv) - len(sys.argv) + 1 + position
            rest = sys.orig_argv[1:start] + sys.orig_argv[start + (1 if equals else 2) :]
            os.execve(sys.executable, [sys.executable, *rest], {**os.environ, "MLSCHED_URL": url})


def _start_quickly() -> None:
    """Skip early garbage collections and one import, which saves a tenth of a short command."""
    gc.set_threshold(200_000)
    # msgspec imports this if it is installed, but needs it only before Python 3.11.
    if (optional := "typing_extensions") not in sys.modules:
        sys.modules[optional] = None  # type: ignore[assignment]
        import_module("msgspec")
        del sys.modules[optional]


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is not None:
        return _run(list(arguments))
    if "_ARGCOMPLETE" in os.environ:
        import_module("mlsched.cli.completion").complete()
    _hide_password()
    if sys.argv[1:2] in (["submit"], ["status"], ["wait"], ["up"]):
        _start_quickly()
    atexit.register(gc.freeze)  # or the exit would look through everything for cycles
    return _run(sys.argv[1:])


def _run(arguments: list[str]) -> int:
    if not sys.stdout:  # closed by the caller
        discard_output()
        sys.stdout = os.fdopen(1, "w")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status = _dispatch(arguments)
        sys.stdout.flush()
    except MlschedError as error:
        say(f"mlsched: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        discard_output()
        return 0
    except OSError as error:
        say(f"mlsched: {error}")
        return 1
    return status

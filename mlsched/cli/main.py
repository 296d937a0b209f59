"""Finding the command, and turning its errors into one line and an exit status."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

import mlsched
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import discard_output, say
from mlsched.errors import BadInput, MlschedError

#: Each command's module and summary. Only the module that is needed gets imported.
COMMANDS = {
    "up": ("cluster", "start Redis, the scheduler and nodes on this machine"),
    "down": ("cluster", "stop them; the queue and history stay"),
    "restart": ("cluster", "restart them, and leave jobs running"),
    "submit": ("submit", "queue a command, a sweep, a job file or a Slurm script"),
    "run": ("run", "submit, stream the output, and exit with the job's status"),
    "status": ("jobs", "list jobs"),
    "top": ("top", "watch the nodes and the queue"),
    "show": ("show", "show one job"),
    "why": ("why", "say why a job waits, and how its priority is made up"),
    "logs": ("logs", "print a job's output"),
    "metrics": ("logs", "print what a job has reported"),
    "replay": ("replay", "show what would be read from past logs, and where a rule would stop"),
    "profile": ("profile", "show how programs depend on cache and memory bandwidth"),
    "wait": ("jobs", "wait for jobs to finish"),
    "cancel": ("jobs", "cancel jobs"),
    "hold": ("amend", "keep queued jobs from starting"),
    "release": ("amend", "let held jobs start"),
    "update": ("amend", "change the urgency or deadline of jobs"),
    "rerun": ("amend", "submit finished jobs again, or the failed jobs of an array"),
    "clean": ("clean", "delete the checkpoints and snapshots of your finished jobs"),
    "leaderboard": ("leaderboard", "rank the jobs of a sweep"),
    "usage": ("usage", "show each user's GPU hours and core hours"),
    "quota": ("usage", "show or set the most that a user may hold at once"),
    "serve": ("serve", "serve a model over HTTP, within a latency target"),
    "tune": ("tune", "find a service's best setting, or simulate it on a larger machine"),
    "load": ("load", "send a service queries at a given rate, and report their latency"),
    "calibrate": ("estimate", "time operators on this machine's CPU or GPU, for estimates"),
    "estimate": ("estimate", "predict a model's latency and memory without running it"),
    "plan": ("plan", "pack many models onto few devices, and deploy them"),
    "nodes": ("nodes", "list nodes, their capacity and their use"),
    "drain": ("nodes", "give a node no new jobs"),
    "resume": ("nodes", "open a drained or faulty node again"),
    "forget": ("nodes", "give up on a node that will not return"),
    "user": ("users", "add, remove or list credentials"),
    "backup": ("backup", "write the queue, history and users to a file"),
    "restore": ("backup", "read a backup into a new cluster"),
    "policy": ("policy", "list the policies, switch to another, or train a learned one"),
    "history": ("history", "export the cluster's past as a trace"),
    "simulate": ("simulate", "replay a trace or a workload under other policies or hardware"),
    "info": ("cluster", "show the cluster's version, policy and processes"),
    "doctor": ("doctor", "check what works on this machine"),
    "demo": ("demo", "watch real training on a throw-away cluster"),
    "scheduler": ("roles", "run the scheduler in the foreground"),
    "node": ("roles", "run a node in the foreground"),
    "flower": ("roles", "run Flower in the foreground"),
    "web": ("roles", "run the dashboard in the foreground"),
    "completion": ("completion", "print the script that completes commands in a shell"),
}


def _usage() -> str:
    lines = [f"  {name:<11} {summary}" for name, (_, summary) in COMMANDS.items()]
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
    if arguments[:1] == ["__complete"]:
        import_module("mlsched.cli.completion").complete(arguments[1:])
        return 0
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
        from mlsched.model.values import suggest

        raise BadInput(f"unknown command {name!r}; {suggest(name, COMMANDS)}")
    module, summary = COMMANDS[name]
    command = getattr(import_module(f"mlsched.cli.{module}"), name)
    return int(command(Parser(name, summary, leading + arguments[1:])) or 0)


def _hide_password() -> None:
    """Anyone can read a process's arguments. Start again with the URL in the environment."""
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    for position, word in enumerate(own):
        flag, equals, url = word.partition("=")
        url = url if equals else "".join(own[position + 1 : position + 2])
        if flag == "--url" and ("@" in url or "password" in url):
            start = len(sys.orig_argv) - len(sys.argv) + 1 + position
            rest = sys.orig_argv[1:start] + sys.orig_argv[start + (1 if equals else 2) :]
            os.execve(sys.executable, [sys.executable, *rest], {**os.environ, "MLSCHED_URL": url})


def _hurry() -> None:
    """Leave out what would take a third of a short command's time."""
    gc.set_threshold(200_000)
    # msgspec loads it if it is there, and needs it only before Python 3.11.
    if (optional := "typing_extensions") not in sys.modules:
        sys.modules[optional] = None  # type: ignore[assignment]
        import_module("msgspec")
        del sys.modules[optional]


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is not None:
        return _run(list(arguments))
    _hide_password()
    if sys.argv[1:2] in (["submit"], ["status"], ["wait"]):
        _hurry()
        status = _run(sys.argv[1:])
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # they leave nothing to tidy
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

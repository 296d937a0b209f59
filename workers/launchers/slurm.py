"""One worker of a batch script's job. The first becomes the script; the rest wait for `srun`."""

import json
import os
import select
import shlex
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress

from . import local, rendezvous, steps
from .variables import CONTROL_VARIABLE, FILES_VARIABLE, SCRIPT_VARIABLE

#: Slurm does not set these, and libraries take them to mean that torchrun is in use.
_NOT_SLURMS = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "CROSS_RANK", "TF_CONFIG"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "LOCAL_SIZE", "CROSS_SIZE"),
)
#: The commands that a script may call. Each is a role of this package.
_COMMANDS = ("srun", "scontrol")
_NO_MODULES = 'echo "mlsched: this node has no modules; ignored: module $*" >&2'


def main(arguments: list[str]) -> int:
    variables, control = os.environ, os.environ[CONTROL_VARIABLE]
    text, files = variables.pop(SCRIPT_VARIABLE, ""), json.loads(variables.pop(FILES_VARIABLE))
    gang = rendezvous.Gang.take() if variables["SLURM_NNODES"] != "1" else None
    for name in [name for name in variables if name in _NOT_SLURMS or name.startswith("PET_")]:
        del variables[name]
    sinks = _open_files(**files) if not (gang and gang.rank) else {}
    scratch = variables["SLURM_TMPDIR"] = tempfile.mkdtemp(prefix="mlsched-")
    try:
        if gang and gang.rank:
            return steps.serve(gang)
        peers = steps.meet(gang, control) if gang else []
        _install_commands(control)
        local.write_file(path := f"{control}/script", text, 0o700)
        _fork_copier(sinks, scratch)
        del peers  # the process that copies the output keeps the links open
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)  # Python has set them to be ignored
        command = [*_interpreter(text), path, *arguments[1:]]
        try:
            os.execvp(command[0], command)
        except FileNotFoundError:
            raise FileNotFoundError(f"the script's interpreter {command[0]} is missing") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _interpreter(text: str) -> list[str]:
    words = text.partition("\n")[0][2:].split() if text.startswith("#!") else []
    if words and not os.path.exists(words[0]):
        words[0] = os.path.basename(words[0])  # another cluster's path
    return words or ["bash"]


def _install_commands(folder: str) -> None:
    """Provide `srun` and the like as programs, and as functions, since `bash -l` resets PATH."""
    bodies = {name: f'{shlex.join([*local.PROGRAM, name])} "$@"' for name in _COMMANDS}
    if not (shutil.which("module") or "BASH_FUNC_module%%" in os.environ):
        bodies |= dict.fromkeys(("module", "ml"), _NO_MODULES)
    for name, body in bodies.items():
        text = f"#!/bin/sh\n{'exec ' * (name in _COMMANDS)}{body}\n"
        local.write_file(f"{folder}/{name}", text, 0o700)
        os.environ[f"BASH_FUNC_{name}%%"] = f"() {{ {body}\n}}"
    os.environ["PATH"] = os.pathsep.join([folder, os.environ.get("PATH", os.defpath)])


def _open_files(output: str, error: str | None, append: bool, required: bool) -> dict[int, int]:
    """Open the script's output files. Returns their descriptors, keyed by 1 and 2."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC)
    opened = {}
    for path in dict.fromkeys((output, error or output)):
        try:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            opened[path] = os.open(path, flags, 0o666)
        except OSError as problem:
            if required:
                raise OSError(
                    f"cannot write the script's output to {path}: {problem.strerror}"
                ) from None
            print(f"mlsched: cannot write {path}: {problem.strerror}", file=sys.stderr, flush=True)
            opened[path] = os.open(os.devnull, os.O_WRONLY)
    return {1: opened[output], 2: opened[error or output]}


def _fork_copier(sinks: dict[int, int], scratch: str) -> None:
    """Fork a process that copies the script's output to its files and the log, and cleans up.

    The script takes this process's place, so it is the one that the supervisor signals.
    """
    pipes = {sink: os.pipe() for sink in set(sinks.values())}
    script = os.getpid()
    if child := os.fork():
        os.waitpid(child, 0)
        for descriptor, sink in sinks.items():
            os.dup2(pipes[sink][1], descriptor)
        return
    try:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not os.fork():  # twice, so that the script has no child that it does not know of
            for _, writing_end in pipes.values():
                os.close(writing_end)
            _copy({reading_end: sink for sink, (reading_end, _) in pipes.items()})
            _await_end(script)
            shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os._exit(0)


def _await_end(pid: int) -> None:
    """Poll until the process exits. Conda's Python and older kernels have no pidfd."""
    with suppress(OSError):
        while True:
            os.kill(pid, 0)
            time.sleep(0.02)


def _copy(sinks: dict[int, int]) -> None:
    while sinks:
        for source in select.select(list(sinks), [], [])[0]:
            if not (data := os.read(source, 65536)):
                del sinks[source]
                continue
            for target in (sinks[source], 1):
                with suppress(OSError):  # on a full disk the job goes on, as under Slurm
                    local.write_all(target, data)

"""One worker of a Slurm job. The first becomes the script; the rest wait for `srun`."""

import os
import shutil
import signal
import socket
import tempfile
from contextlib import suppress
from typing import Any

from mlsched.attach import channel
from mlsched.model.addresses import LOOPBACK, is_loopback
from mlsched.model.environment import SECRET_VARIABLE
from mlsched.runtime.reporting import CONTROL_VARIABLE
from mlsched.slurm import hostlist, programs

from . import local, script_output
from .steps.allocation import Job, Worker, publish, read_job

#: Slurm does not set these, and libraries take them to mean that torchrun is in use.
_NOT_SLURMS = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "CROSS_RANK", "TF_CONFIG"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "LOCAL_SIZE", "CROSS_SIZE"),
    SECRET_VARIABLE,
)
_NO_MODULES = 'echo "mlsched: this node has no modules; ignored: module $*" >&2'
_FALLBACK = "command_not_found_handle"
_FIND_ANYWAY = f"""() {{ [ ! -x "${CONTROL_VARIABLE}/$1" ] || exec "${CONTROL_VARIABLE}/$@"
echo "$0: line $BASH_LINENO: $1: command not found" >&2; return 127
}}"""
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")


def main(arguments: list[str]) -> int:
    control = os.environ[CONTROL_VARIABLE]
    job = read_job(control)
    sinks = {} if job.rank else script_output.open_files(job)
    scratch = os.environ["SLURM_TMPDIR"] = tempfile.mkdtemp(prefix="mlsched-")
    os.environ.update(SLURM_JOB_UID=str(os.getuid()), SLURM_JOB_GID=str(os.getgid()))
    try:
        _install_commands(control)
        if job.rank:
            return _serve(job)
        job, links = _meet(job)
        hosts = hostlist.compress(worker.host for worker in job.workers)
        os.environ.update(SLURM_JOB_NODELIST=hosts, SLURM_NODELIST=hosts)
        variables = {name: value for name, value in os.environ.items() if name[:6] == "SLURM_"}
        script_output.fork_copier(control, sinks, scratch)
        del links  # the process that copies the output keeps them open
        publish(control, job._replace(variables=variables))
        set_variables(control)
        os.environ["SLURM_TASK_PID"] = str(os.getpid())
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)  # Python has set them to be ignored
        command = [*local.PROGRAM, "attach", channel.MAIN]
        if not job.is_attached:
            command = [*_interpreter(f"{control}/{programs.SCRIPT_FILE}"), *arguments[1:]]
        try:
            os.execvp(command[0], command)
        except FileNotFoundError:
            raise FileNotFoundError(f"the script's interpreter {command[0]} is missing") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _about(job: Job) -> dict[str, Any]:
    """What only this worker knows: its GPUs, and whether it can find the others by name."""
    names, numbers = (os.environ.get(n, "") for n in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"))
    gpus = list(zip(names.split(","), numbers.split(","), strict=False)) if names else []
    return {"gpus": gpus, "knows_names": all(_is_named(job, worker) for worker in job.workers)}


def _is_named(job: Job, worker: Worker) -> bool:
    """Whether the worker's name leads to it."""
    is_here = worker.address == job.workers[job.rank].address
    if is_here and worker.host == socket.gethostname():
        return True
    with suppress(OSError, UnicodeError):
        found = {str(each[4][0]) for each in socket.getaddrinfo(worker.host, None)}
        return is_here or not all(map(is_loopback, found))
    return False


def _serve(job: Job) -> int:
    from . import rendezvous
    from .steps.remote import Server

    first = rendezvous.join(gang := rendezvous.Gang.take())
    server = Server(first.address, gang.secret)
    first.send(_about(job) | {"server": server.address})
    return server.serve(first)


def _meet(job: Job) -> tuple[Job, object]:
    """Learn what each worker has. Also returns the links, at whose closing the others exit."""
    reports, links = [_about(job)], []
    if len(job.workers) > 1:
        from . import rendezvous  # slow to import

        gang = rendezvous.Gang.take()
        links = [link for link, _ in rendezvous.gather(gang).values()]
        reports += (link.receive() for link in links)
        job = job._replace(secret=gang.secret.decode())
    workers = [
        worker._replace(gpus=report["gpus"], server=report.get("server", ()))
        for worker, report in zip(job.workers, reports, strict=True)
    ]
    if not all(report["knows_names"] for report in reports):
        hosts = [
            w.address if w.address != LOOPBACK else _loopback(n) for n, w in enumerate(workers)
        ]
        hosts = [socket.gethostname()] if len(workers) == 1 else hosts
        workers = [worker._replace(host=host) for worker, host in zip(workers, hosts, strict=True)]
    return job._replace(workers=workers), links


def _loopback(number: int) -> str:
    """Workers on one machine still need names that differ."""
    return f"127.0.{number // 250}.{number % 250 + 1}"


def _interpreter(script: str) -> list[str]:
    """The command that runs the script."""
    with open(script, "rb") as file:
        line = os.fsdecode(file.readline())
    words = (line[2:].split() if line.startswith("#!") else []) or ["bash"]
    if not os.path.exists(words[0]):
        words[0] = os.path.basename(words[0])  # another cluster's path
    is_login = any(w == "--login" or (w[:1] == "-" != w[1:2] and "l" in w) for w in words[1:])
    if is_login and any(os.path.basename(word) in _SHELLS for word in words):
        # The profile sets PATH anew.
        words += ["-c", f'PATH="${CONTROL_VARIABLE}:$PATH"; . "$0"']
    return [*words, script]


def _install_commands(control: str) -> None:
    texts = {name: programs.command_text(name) for name in programs.NAMES}
    entry = f"{local.PROGRAM[-1]}/__main__.py"
    code = (
        f"import sys; sys.argv[1:1] = ['srun']; __file__ = {entry!r}; exec(open(__file__).read())"
    )
    texts["srun"] = programs.text(code, "-IS")
    if not (shutil.which("module") or "BASH_FUNC_module%%" in os.environ):
        texts |= dict.fromkeys(("module", "ml"), f"#!/bin/sh\n{_NO_MODULES}\n")
    for name, text in texts.items():
        local.write_file(f"{control}/{name}", text, 0o700)


def set_variables(control: str) -> None:
    """Put Slurm's commands first on PATH, and take away what a job under Slurm would not have."""
    variables = os.environ
    for name in [name for name in variables if name in _NOT_SLURMS or name.startswith("PET_")]:
        del variables[name]
    variables["PATH"] = os.pathsep.join([control, variables.get("PATH", os.defpath)])
    # A script that sets PATH anew still finds them. Plain functions would take `srun &`'s signals.
    variables[f"BASH_FUNC_{_FALLBACK}%%"] = _FIND_ANYWAY

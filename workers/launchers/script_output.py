"""A batch script's files: its input, and its output, which goes to the job's log too."""

import os
import select
import shutil
import signal
import sys
import time
from contextlib import suppress

from mlsched.attach.stdio import write_all

from ..supervisor.folder import open_pipe, read_bytes
from .steps.allocation import LOG_PIPE, Job

#: By the cause of a stop, the end of Slurm's line about it, which people search their output for.
_LAST_WORDS = {
    "cancelled": "",
    "time_limit": " DUE TO TIME LIMIT",
    "requeued": " DUE TO JOB REQUEUE",
    "preempted": " DUE TO PREEMPTION",
    "node_lost": " DUE TO NODE FAILURE",
}


def open_files(job: Job) -> dict[int, int]:
    """Take the script's input, and open its output files. Returns those, keyed by 1 and 2."""
    if job.input:
        try:
            os.dup2(os.open(job.input, os.O_RDONLY), 0)
        except OSError as problem:
            raise OSError(f"cannot read the input {job.input}: {problem.strerror}") from None
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if job.append else os.O_TRUNC)
    opened = {}
    for path in dict.fromkeys((job.output, job.error or job.output)):
        try:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            is_log = path in ("/dev/stdout", "/dev/stderr")  # which gets it all in any case
            opened[path] = os.open(os.devnull if is_log else path, flags, 0o666)
        except OSError as problem:
            if job.needs_files:
                raise OSError(
                    f"cannot write the script's output to {path}: {problem.strerror}"
                ) from None
            print(f"mlsched: cannot write {path}: {problem.strerror}", file=sys.stderr, flush=True)
            opened[path] = os.open(os.devnull, os.O_WRONLY)
    return {1: opened[job.output], 2: opened[job.error or job.output]}


def fork_copier(control: str, sinks: dict[int, int], scratch: str) -> None:
    """Fork a process that copies the script's output to its files and the log, and cleans up.

    The script takes this process's place, so it is the one that the supervisor signals.
    """
    pipes = {sink: os.pipe() for sink in set(sinks.values())}
    script, log_pipe = os.getpid(), open_pipe(f"{control}/{LOG_PIPE}")
    if child := os.fork():
        os.waitpid(child, 0)
        for descriptor, sink in sinks.items():
            os.dup2(pipes[sink][1], descriptor)
        return
    try:
        os.setsid()  # or a signal to the script's group would end it
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not os.fork():  # twice, so that the script has no child that it does not know of
            for _, writing_end in pipes.values():
                os.close(writing_end)
            files = {reading_end: sink for sink, (reading_end, _) in pipes.items()}
            _copy(files, log_pipe, script, f"{control}/stop", sinks[2])
            shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os._exit(0)


def _is_alive(pid: int) -> bool:
    with suppress(OSError):
        os.kill(pid, 0)
        return True
    return False


def _copy(files: dict[int, int], log_pipe: int, script: int, stop_file: str, errors: int) -> None:
    """Until the script has ended. It may close its output before that."""
    is_announced = False
    while True:
        is_last = not (files or _is_alive(script))
        ready = select.select([*files, log_pipe], [], [], 0 if is_last else 1 if files else 0.02)[0]
        is_announced = is_announced or _announce_stop(stop_file, errors)
        if is_last and not ready:
            return
        for source in ready:
            if not (data := os.read(source, 65536)):
                del files[source]
            for target in filter(None, (files.get(source), 1)):
                with suppress(OSError):  # on a full disk the job goes on, as under Slurm
                    write_all(target, data)


def _announce_stop(stop_file: str, errors: int) -> bool:
    with suppress(OSError, KeyError):
        cause, job = _LAST_WORDS[read_bytes(stop_file).decode()], os.environ["SLURM_JOB_ID"]
        event = f"ON {os.environ['SLURMD_NODENAME']} CANCELLED AT {time.strftime('%FT%T')}{cause}"
        write_all(errors, f"slurmstepd: error: *** JOB {job} {event} ***\n".encode())
        return True
    return False

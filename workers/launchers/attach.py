"""A client's command inside a job: the step of an `srun` outside, or the hold of `salloc`."""

import json
import os
import signal
import threading
from contextlib import suppress
from functools import partial

from mlsched.attach import channel, node_socket, stdio
from mlsched.runtime.reporting import CONTROL_VARIABLE

from .slurm import set_variables
from .steps.allocation import Job, read_allocation
from .steps.process import Order, Process

#: Where a client's value would cut the step off from its job.
_JOBS_OWN = ("TMPDIR", "PYTHONPATH")


def main(arguments: list[str]) -> int:
    control = os.environ[CONTROL_VARIABLE]
    job = read_allocation(control)
    link = channel.through_node(partial(node_socket.connect, control, arguments[0].encode()))
    try:
        asked = json.loads(link.receive()[1])
        if "arguments" not in asked:
            link.send(channel.OUTPUT, json.dumps(job.variables).encode())
            if asked["stays"]:
                link.flush()
                os.execvp("sleep", ["sleep", "infinity"])
            return int(link.receive()[1])
    except EOFError:
        raise OSError("the command that asked for this job has gone") from None
    own = {name: os.environ[name] for name in _JOBS_OWN if name in os.environ}
    if more := asked["variables"].get("PYTHONPATH"):
        own["PYTHONPATH"] = os.pathsep.join([more, own["PYTHONPATH"]])
    os.environ.update({**asked["variables"], **own, **job.variables})
    set_variables(control)
    command, folder = [f"{control}/srun", *asked["arguments"]], asked["folder"] or os.getcwd()
    return _run(Order(command, dict(os.environ), folder, (), asked["terminal"]), link, job)


def _run(order: Order, link: channel.Channel, job: Job) -> int:
    statuses, has_ended = list[int](), threading.Event()

    def emit(kind: bytes, data: bytes) -> None:
        if job.is_attached and kind in (channel.OUTPUT, channel.ERROR):
            with suppress(OSError):
                stdio.write_all(1, data)  # the job's log
        link.send(kind, data)
        if kind == channel.EXIT:
            statuses.append(int(data))
            has_ended.set()

    def tell_srun(number: int) -> None:
        """It passes signals on to its tasks."""
        if not has_ended.is_set():
            with suppress(OSError):
                os.kill(process.pid, number)

    def listen() -> None:
        with suppress(EOFError):
            while True:
                kind, data = link.receive()
                tell_srun(int(data)) if kind == channel.SIGNAL else process.post(kind, data)
        tell_srun(signal.SIGTERM)

    process = Process(order, emit)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: tell_srun(number))
    threading.Thread(target=listen, daemon=True).start()
    while not has_ended.wait(0.25):  # Python runs a handler only once the main thread wakes
        pass
    link.flush()
    return statuses[0] if statuses[0] >= 0 else 128 - statuses[0]

"""A client's command inside a task: that of `exec`, an `srun` outside, or the hold of `salloc`."""

import json
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from mlsched.attach import channel, node_socket, stdio
from mlsched.runtime.reporting import CONTROL_VARIABLE
from mlsched.slurm.programs import JOB_FILE

from ..supervisor.launch import Entrance
from ..supervisor.node_link import connect_as
from .steps.process import Order, Process

#: Where a client's value would cut the step off from its job.
_JOBS_OWN = ("TMPDIR", "PYTHONPATH")
#: How long a command may take to end once its client has gone.
_HANG_UP_SECONDS = 5.0


def main(arguments: list[str]) -> int:
    """The arguments are the client's token, and the entrance if the task is in a container."""
    token = arguments[0].encode()
    entry = Entrance(*json.loads(arguments[1])) if arguments[1:] else None
    control = entry.control if entry else os.environ[CONTROL_VARIABLE]
    # With the node's rights, it must not follow what the job may have put in its control folder.
    direct = entry and entry.node and partial(connect_as, *entry.node, token)
    link = channel.through_node(direct or partial(node_socket.connect, control, token))
    try:
        asked = json.loads(link.receive()[1])
        if "command" in asked:
            return _run_command(asked, link, control, entry)
        return 1 if entry else _run_step(asked, link, control)
    except EOFError:
        raise OSError("the command that asked for this job has gone") from None


def _enter_allocation(control: str, variables: dict[str, str]) -> bool:
    """Set a batch script's variables. Returns whether the job is that of an attached `srun`."""
    from .slurm import set_variables
    from .steps.allocation import read_allocation

    os.environ.update(variables | dict((job := read_allocation(control)).variables))
    set_variables(control)
    return job.is_attached


def _run_command(
    asked: dict[str, Any], link: channel.Channel, control: str, entry: Entrance | None
) -> int:
    """Without the control folder, it cannot be taken for the job's training or for its saving."""
    words = ["/usr/bin/env", "-u", "SLURM_TASK_PID", "-u", CONTROL_VARIABLE, "MLSCHED_HOOKS=off"]
    if not entry and os.path.exists(f"{control}/{JOB_FILE}"):
        with suppress(OSError):  # it is not the first worker
            _enter_allocation(control, {})
            del words[3:5]  # `srun` needs it
    terminal = asked["terminal"]
    outside = (entry.with_terminal if terminal else entry.command) if entry else []
    order = Order(
        [*outside, *words, *asked["command"]], dict(os.environ), os.getcwd(), (), terminal
    )
    if entry and entry.node:  # the node cannot see what the engine runs for it
        threading.Thread(target=_stay_present, args=(control,), daemon=True).start()
    return _run(order, link, control, lambda process, n: process.post(channel.SIGNAL, b"%d" % n))


def _run_step(asked: dict[str, Any], link: channel.Channel, control: str) -> int:
    if "arguments" not in asked:
        from .steps.allocation import read_allocation

        link.send(channel.OUTPUT, json.dumps(read_allocation(control).variables).encode())
        if asked["stays"]:
            link.flush()
            os.execvp("sleep", ["sleep", "infinity"])
        return int(link.receive()[1])
    own = {name: os.environ[name] for name in _JOBS_OWN if name in os.environ}
    if more := asked["variables"].get("PYTHONPATH"):
        own["PYTHONPATH"] = os.pathsep.join([more, own["PYTHONPATH"]])
    is_logged = _enter_allocation(control, asked["variables"] | own)
    command, folder = [f"{control}/srun", *asked["arguments"]], asked["folder"] or os.getcwd()
    order = Order(command, dict(os.environ), folder, (), asked["terminal"])
    # `srun` passes signals on to its tasks.
    return _run(order, link, control, lambda process, n: os.kill(process.pid, n), is_logged, True)


def _note_presence(control: str) -> None:
    """The node takes a change to the control folder for a sign that the task is not idle."""
    with suppress(OSError):
        os.utime(control, follow_symlinks=False)


def _stay_present(control: str) -> None:
    while True:
        _note_presence(control)
        time.sleep(1)


def _run(
    order: Order,
    link: channel.Channel,
    control: str,
    send_signal: Callable[[Process, int], None],
    is_logged: bool = False,
    is_step: bool = False,
) -> int:
    statuses, has_ended = list[int](), threading.Event()

    def emit(kind: bytes, data: bytes) -> None:
        if is_logged and kind in (channel.OUTPUT, channel.ERROR):
            with suppress(OSError):
                stdio.write_all(1, data)  # the job's log
        if kind != channel.TAKEN and (is_step or order.terminal):
            _note_presence(control)
        link.send(kind, data)
        if kind == channel.EXIT:
            statuses.append(int(data))
            has_ended.set()

    def tell(number: int) -> None:
        if not has_ended.is_set():
            with suppress(OSError):
                send_signal(process, number)

    def listen() -> None:
        with suppress(EOFError):
            while True:
                kind, data = link.receive()
                if kind == channel.PRESENT:
                    _note_presence(control)
                tell(int(data)) if kind == channel.SIGNAL else process.post(kind, data)
        tell(signal.SIGTERM if is_step else signal.SIGHUP)
        if not (is_step or has_ended.wait(_HANG_UP_SECONDS)):
            with suppress(OSError):
                os.kill(process.pid, signal.SIGKILL)

    process = Process(order, emit)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: tell(number))
    threading.Thread(target=listen, daemon=True).start()
    while not has_ended.wait(0.25):  # Python runs a handler only once the main thread wakes
        pass
    link.flush()
    return statuses[0] if statuses[0] >= 0 else 128 - statuses[0]

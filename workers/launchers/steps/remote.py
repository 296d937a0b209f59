"""Running a step's tasks on a worker other than the first."""

import json
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError

from mlsched.attach import channel
from mlsched.runtime.reporting import CONTROL_VARIABLE

from ...supervisor.scratch import without_scratch
from .. import local, rendezvous
from .allocation import Job
from .process import Order, Process

#: Variables that each worker sets for itself, whatever values the script gave them.
_OWN = (
    *("MLSCHED_NODE", CONTROL_VARIABLE, "MLSCHED_CHECKPOINT_DIR", "SLURM_JOB_GPUS"),
    *("SLURM_TMPDIR", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
)


def start(
    job: Job, worker: int, order: Order, emit: Callable[[bytes, bytes], object]
) -> rendezvous.Link:
    """In `srun`: start a task there. The link takes the same messages as a `Process`."""
    address, port = job.workers[worker].server
    connected = socket.create_connection((str(address), int(port)), timeout=30)
    link = rendezvous.Link(connected, job.secret.encode(), challenges_first=False)
    link.post(channel.COMMAND, json.dumps(order).encode())

    def pass_on() -> None:
        with suppress(OSError, EOFError):
            while (message := link.fetch())[0] != channel.EXIT:
                emit(*message)
            emit(*message)
            return
        emit(channel.EXIT, b"%d" % -signal.SIGKILL)

    threading.Thread(target=pass_on, daemon=True).start()
    return link


class Server:
    """On another worker: takes tasks from the first."""

    def __init__(self, address: str, secret: bytes) -> None:
        self._socket = socket.create_server((address, 0), family=rendezvous.family(address))
        self.address = self._socket.getsockname()[:2]
        self._secret = secret
        self._running: dict[Process, threading.Event] = {}
        threading.Thread(target=self._accept, daemon=True).start()

    def serve(self, first: rendezvous.Link) -> int:
        """Run tasks until the first worker has ended."""
        status = 0
        try:
            local.raise_on_sigterm()
            with suppress(OSError, EOFError):
                first.receive()
        except local.Terminated:
            status = 128 + signal.SIGTERM
        for process in (running := self._running.copy()):
            process.post(channel.SIGNAL, b"%d" % signal.SIGTERM)
        for has_ended in running.values():
            has_ended.wait()
        return status

    def _accept(self) -> None:
        while True:
            threading.Thread(
                target=self._run, args=(self._socket.accept()[0],), daemon=True
            ).start()

    def _run(self, connected: socket.socket) -> None:
        """The task is killed if the link closes before it has ended."""
        try:
            link = rendezvous.Link(connected, self._secret, challenges_first=True)
            order = _localised(Order(*json.loads(link.fetch()[1])))
        except (OSError, EOFError, AuthenticationError, AssertionError):
            return
        has_ended = threading.Event()

        def emit(kind: bytes, data: bytes) -> None:
            link.post(kind, data)
            if kind == channel.EXIT:
                has_ended.set()

        self._running[process := Process(order, emit)] = has_ended
        with suppress(OSError, EOFError):
            while True:
                process.post(*link.fetch())
        process.post(channel.SIGNAL, b"%d" % signal.SIGKILL)
        has_ended.wait()
        del self._running[process]


def _localised(order: Order) -> Order:
    given, own = order.variables, os.environ
    variables = given | {name: own[name] for name in _OWN if name in own}
    if "PATH" in given and CONTROL_VARIABLE in given:
        variables["PATH"] = given["PATH"].replace(given[CONTROL_VARIABLE], own[CONTROL_VARIABLE])
    if "TMPDIR" in own and without_scratch(tmp := given.get("TMPDIR", "")) != tmp:
        variables["TMPDIR"] = own["TMPDIR"]  # the script has left it to the scheduler
    # With a snapshot, each node has the job's folder in a place of its own.
    is_home = order.folder == given.get("SLURM_SUBMIT_DIR") and not os.path.isdir(order.folder)
    return order._replace(variables=variables, folder=os.getcwd() if is_home else order.folder)

"""Running the tasks of an `srun` on a worker other than the first."""

import json
import os
import re
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from multiprocessing import AuthenticationError
from typing import IO, Any

from . import local, rendezvous
from .variables import CONTROL_VARIABLE

#: Variables that each worker sets for itself, whatever values the script gave them.
_OWN = (
    *("CUDA_VISIBLE_DEVICES", "MLSCHED_NODE", CONTROL_VARIABLE, "MLSCHED_CHECKPOINT_DIR"),
    *("SLURM_NODEID", "SLURMD_NODENAME", "SLURM_JOB_GPUS", "SLURM_TMPDIR"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
)


def spread(tasks: int, workers: int) -> list[int]:
    """Divide the tasks evenly among the workers, giving each at least one."""
    each, more = divmod(max(tasks, workers), workers)
    return [each + (worker < more) for worker in range(workers)]


def task_variables(common: dict[str, str], rank: int, place: int, gpus: int) -> dict[str, str]:
    """Return a task's environment. `place` is its local rank, and `gpus` how many it sees."""
    variables = common | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(place)}
    devices = common.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if gpus and len(devices) >= gpus:
        first = place * gpus % (len(devices) // gpus * gpus)
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices[first : first + gpus])
    return variables


def meet(gang: rendezvous.Gang, control: str) -> list[rendezvous.Link]:
    """In the first worker, record where the others listen. They exit when the links close."""
    links = [link for link, _ in rendezvous.gather(gang).values()]
    about = {"secret": gang.secret.decode(), "addresses": [link.receive() for link in links]}
    local.write_file(f"{control}/steps", json.dumps(about), 0o600)
    return links


def connect(worker: int) -> rendezvous.Link:
    with open(f"{os.environ[CONTROL_VARIABLE]}/steps") as file:
        about = json.load(file)
    connected = socket.create_connection(tuple(about["addresses"][worker - 1]), timeout=30)
    return rendezvous.Link(connected, about["secret"].encode(), challenges_first=False)


def serve(gang: rendezvous.Gang) -> int:
    first, running = rendezvous.join(gang), list[subprocess.Popen[bytes]]()
    server = socket.create_server((first.address, 0), family=rendezvous.family(first.address))

    def answer(connected: socket.socket) -> None:
        with suppress(OSError, EOFError, AuthenticationError, AssertionError):
            _run(rendezvous.Link(connected, gang.secret, challenges_first=True), running)

    def accept() -> None:
        while True:
            threading.Thread(target=answer, args=(server.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    first.send(server.getsockname()[:2])
    status = 0
    try:
        local.raise_on_sigterm()
        with suppress(OSError, EOFError):
            first.receive()
    except local.Terminated:
        status = 128 + signal.SIGTERM
    for process in list(running):
        process.terminate()
    for process in list(running):
        process.wait()
    return status


def _run(link: rendezvous.Link, running: list[subprocess.Popen[bytes]]) -> None:
    """Run one task of an `srun`, and send back its output and status. It ends with the link."""
    order, lock = link.receive(), threading.Lock()

    def send(*message: Any) -> None:
        with lock, suppress(OSError):
            link.send(message)

    def forward(descriptor: int, pipe: IO[bytes]) -> None:
        while data := os.read(pipe.fileno(), 65536):
            send(descriptor, data.decode("latin-1"))

    common = order["env"] | {name: os.environ[name] for name in _OWN if name in os.environ}
    if "TMPDIR" in os.environ and re.search(r"/mlsched-[0-9a-f]{10}$", common.get("TMPDIR", "")):
        common["TMPDIR"] = os.environ["TMPDIR"]  # the script has left it to the scheduler
    # With a snapshot, each node has the job's folder in a place of its own.
    is_home = order["cwd"] == order["env"].get("SLURM_SUBMIT_DIR") and not os.path.isdir(
        order["cwd"]
    )
    try:
        process = local.spawn(
            order["command"],
            env=task_variables(common, order["rank"], order["place"], order["gpus"]),
            cwd=None if is_home else order["cwd"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except OSError as error:
        send(2, f"srun: {error}\n")
        send(0, 127)
        return
    running.append(process)

    def end_with_link() -> None:
        with suppress(OSError, EOFError):
            link.receive()
        process.terminate()

    threading.Thread(target=end_with_link, daemon=True).start()
    pipes = enumerate((process.stdout, process.stderr), start=1)
    copiers = [threading.Thread(target=forward, args=each, daemon=True) for each in pipes]
    for copier in copiers:
        copier.start()
    status = local.status_of(process)
    for copier in copiers:
        copier.join(2)  # a process that it left behind may hold the pipe
    running.remove(process)
    send(0, status)

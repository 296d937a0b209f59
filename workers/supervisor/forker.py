"""A small resident process that forks a detached supervisor for each request of its node.

A fork takes a millisecond, where a new interpreter would take forty.
"""

import gc
import os
import signal
import socket
from contextlib import suppress

from .supervise import supervise


def serve() -> None:
    """Each request on standard input is a task's folder, with the task's lock attached."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nothing need be reaped
    gc.freeze()  # or each supervisor would copy the pages that a collection touches
    while True:
        path, locks, _, _ = socket.recv_fds(requests, 8192, 1)
        if not path:
            return
        with suppress(OSError):  # the node then finds the lock free and the task unclaimed
            if os.fork() == 0:
                requests.close()
                _become_supervisor(os.fsdecode(path))
        os.close(locks[0])


def _become_supervisor(path: str) -> None:
    """The lock stays open until this process ends, which is how a node knows that it lives."""
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # The node's own stderr may be a pipe, whose reader would wait for this process.
        os.dup2(0, 2)
        supervise(path)
    except BaseException:
        import traceback

        with open(f"{path}/supervisor.error", "w") as file:
            traceback.print_exc(file=file)
    finally:
        os._exit(0)

"""The fork server: a small resident process that gives each task of its node a supervisor.

A fork takes a millisecond where a new interpreter would take forty. But the child then pays for
each page that it touches, so a supervisor that has just finished a task gets the next.
"""

import gc
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import NamedTuple

from .supervise import supervise

#: How long a supervisor waits for another task.
_LINGER_SECONDS = 1.0


class _Request(NamedTuple):
    folder: bytes
    #: The task's lock. It stays open until the task ends, so the node knows that it is supervised.
    lock: int
    #: A file in memory with what to run. It holds the environment, which no disk should.
    launch: int


def _send(line: socket.socket, request: _Request) -> None:
    socket.send_fds(line, [request.folder], request[1:])


def _receive(line: socket.socket) -> _Request | None:
    folder, descriptors, _, _ = socket.recv_fds(line, 8192, 2)
    return _Request(folder, *descriptors) if folder else None


def serve() -> None:
    """Each request on standard input is a task's folder, with its lock and its launch."""
    requests = socket.socket(fileno=os.dup(0))
    if "--greet" in sys.argv:
        requests.send(b"+")
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    offers, offering = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nothing need be reaped
    gc.freeze()  # or each supervisor would copy the pages that a collection touches
    while request := _receive(requests):
        with suppress(OSError):  # the node then finds the lock free and the task unclaimed
            if not _hand_over(request, offers) and os.fork() == 0:
                requests.close()
                offers.close()
                _become_supervisor(request, offering)
        os.close(request.lock)
        os.close(request.launch)


def _hand_over(request: _Request, offers: socket.socket) -> bool:
    """Send the request to an idle supervisor. False if none is still waiting."""
    while True:
        try:
            (descriptor,) = socket.recv_fds(offers, 1, 1)[1]
        except BlockingIOError:
            return False
        with socket.socket(fileno=descriptor) as line, suppress(OSError):
            _send(line, request)
            return True


def _await_request(offering: socket.socket) -> _Request | None:
    own, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with own, suppress(OSError):
        with theirs:
            socket.send_fds(offering, [b"+"], [theirs.fileno()])
        select.select([own], [], [], _LINGER_SECONDS)
        own.shutdown(socket.SHUT_RD)  # a request has either come by now, or fails to be sent
        return _receive(own)
    return None


def _become_supervisor(first: _Request, offering: socket.socket) -> None:
    request: _Request | None = first
    folder = ""
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # The node's own stderr may be a pipe, whose reader would wait for this process.
        os.dup2(0, 2)
        while request and supervise(folder := os.fsdecode(request.folder), request.launch):
            _close_all_but(offering.fileno())
            request = _await_request(offering)
    except BaseException:
        import traceback

        with open(f"{folder}/supervisor.error", "w") as file:
            traceback.print_exc(file=file)
    finally:
        os._exit(0)


def _close_all_but(kept: int) -> None:
    signal.set_wakeup_fd(-1)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, kept}:
        with suppress(OSError):  # one was the listing's own
            os.close(descriptor)

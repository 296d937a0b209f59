"""The process in which a gateway has its model loaded.

For cores this loads the model once and forks an engine on request, so that all share its weights
and a new one is ready in milliseconds. For an accelerator it is the engine itself.
"""

import gc
import json
import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from mlsched.serving import wire
from mlsched.serving.engine.order import Order

if TYPE_CHECKING:
    from mlsched.serving.engine.runner import Runner

#: Engines give way to the gateway, which shares their cores and has every query to pass on.
NICENESS = 5


def _serve(link: socket.socket, runner: "Runner") -> None:
    wire.send(link, wire.Born(os.getpid()))
    charged = time.process_time()
    while True:
        charged = runner.answer(link, wire.receive(link), charged)


def _fork_engines(link: socket.socket, runner: "Runner", niceness: int) -> None:
    """Fork an engine for each request, which is a core's number and the engine's socket."""
    gc.freeze()  # a collection would write to, and so copy, every page with an object on it
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        core, descriptors, _, _ = socket.recv_fds(link, 4, 1)
        if not descriptors:
            return
        with socket.socket(fileno=descriptors[0]) as own:
            if os.fork() == 0:
                link.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.sched_setaffinity(0, {int.from_bytes(core, "big")})
                os.nice(niceness)
                _serve(own, runner)


def _host(link: socket.socket, order: Order) -> None:
    os.nice(NICENESS * order.gives_way)
    from mlsched.serving.engine import choice, sources  # torch takes seconds to import, so only now
    from mlsched.serving.engine.runner import Runner

    on_cores = order.device == "cores"
    try:
        runner = Runner(sources.load(order._replace(device="cpu") if on_cores else order))
        contenders = choice.choose(runner, order)
        loaded = replace(runner.loaded(order.max_size), contenders=contenders)
    except Exception as error:
        wire.send(link, wire.Failed(sources.cause(error)))
        return
    wire.send(link, loaded, runner.example)
    if on_cores:
        _fork_engines(link, runner, NICENESS * (not order.gives_way))
    else:
        _serve(link, runner)


def main(descriptor: str, order: str) -> None:
    with suppress(ConnectionError):  # the gateway has gone, or has no more use for this engine
        _host(socket.socket(fileno=int(descriptor)), Order(*json.loads(order)))
    os._exit(0)

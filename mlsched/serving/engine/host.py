"""`python -m mlsched.serving.engine FD DEVICE MODEL SCALE MAX_SIZE`, started by a gateway.

For cores this loads the model once and forks an engine on request, so that all share its weights
and a new one is ready in milliseconds. For an accelerator it is the engine itself.
"""

import gc
import os
import signal
import socket
import sys
import time
from contextlib import suppress

import torch

from mlsched.serving import wire
from mlsched.serving.catalogue import parse_source
from mlsched.serving.engine import sources
from mlsched.serving.engine.runner import Runner, answer
from mlsched.serving.engine.sources import cause

#: Engines give way to the gateway, which shares their cores and has every query to pass on.
NICENESS = 5


def _serve(link: socket.socket, runner: Runner) -> None:
    wire.send(link, wire.Born(os.getpid()))
    charged = time.process_time()
    while True:
        charged = answer(link, runner, wire.receive(link)[1], charged)


def _fork_engines(link: socket.socket, runner: Runner) -> None:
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
                os.sched_setaffinity(0, {int.from_bytes(core)})
                os.nice(NICENESS)
                _serve(own, runner)


def main(link: socket.socket, device: str, model: str, scale: str, max_size: str) -> None:
    torch.set_num_threads(1)
    place = "cpu" if device == "cores" else device
    try:
        runner = Runner(sources.load(parse_source(model), float(scale), place))
        profile = runner.measure(int(max_size))
    except Exception as error:
        wire.send(link, wire.Failed(cause(error)))
        return
    wire.send(link, wire.Loaded(runner.signature, profile), runner.example)
    if device == "cores":
        _fork_engines(link, runner)
    else:
        _serve(link, runner)


if __name__ == "__main__":
    with suppress(ConnectionError):  # the gateway has gone, or has no more use for this engine
        main(socket.socket(fileno=int(sys.argv[1])), *sys.argv[2:])
    os._exit(0)

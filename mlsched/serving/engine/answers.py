"""Running one batch for a gateway."""

import socket
import time
from collections.abc import Sequence

import torch

from mlsched.serving import wire
from mlsched.serving.engine.failures import describe
from mlsched.serving.engine.runner import Runner
from mlsched.serving.signature import Array


def answer(link: socket.socket, runner: Runner, inputs: Sequence[Array], since: float) -> float:
    """It is charged the CPU time from `since`. Returns the time up to which it was."""
    try:
        outputs = runner.run(inputs)
    except Exception as error:
        no_memory = isinstance(error, MemoryError) or "memory" in str(error).lower()
        wire.send(link, wire.Failed(describe(error), by_input=not no_memory))
        if runner.device.startswith("cuda"):
            torch.cuda.synchronize(runner.device)  # raises if the device is unusable from now on
        return since
    wire.send(link, wire.Done((until := time.process_time()) - since), outputs)
    return until

"""Holding an engine to its share of a device's compute."""

import math
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import structlog

log = structlog.get_logger()

_CONTROL = "nvidia-cuda-mps-control"
_MPS_SECONDS = 3.0


def niceness(percent: float) -> int:
    """The niceness for a share of a core. Linux weighs a process 1.25 times less for each step."""
    return min(19, max(0, round(math.log(100 / percent, 1.25))))


def gpu_variables(percent: float) -> dict[str, str]:
    """The variables that limit a process's share of a GPU. CUDA heeds them only under MPS."""
    return {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(min(100, math.ceil(percent)))}


@contextmanager
def mps() -> Iterator[dict[str, str]]:
    """Run an MPS daemon for this job, if MPS is installed. Yields the variables for its clients."""
    if not (control := shutil.which(_CONTROL)):
        log.warning(f"no {_CONTROL}, so replicas take turns and their shares are not enforced")
        yield {}
        return
    # A socket's path must be short, which the job's own TMPDIR may not be.
    with tempfile.TemporaryDirectory(prefix="mlsched-mps-", dir="/tmp") as folder:
        variables = dict.fromkeys(("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"), folder)
        daemon = subprocess.Popen(
            [control, "-f"], env=os.environ | variables, stdin=subprocess.DEVNULL
        )
        give_up, pipe = time.monotonic() + _MPS_SECONDS, os.path.join(folder, "control")
        while daemon.poll() is None and not os.path.exists(pipe) and time.monotonic() < give_up:
            time.sleep(0.02)
        if daemon.poll() is not None:
            log.warning("MPS did not start, so shares are not enforced", status=daemon.returncode)
            yield {}
            return
        log.info("MPS started", pid=daemon.pid)
        try:
            # The daemon has only this job's GPU, and its clients know that one as the first.
            yield variables | {"CUDA_VISIBLE_DEVICES": "0"}
        finally:
            with suppress(OSError, subprocess.TimeoutExpired):
                environment = os.environ | variables
                subprocess.run([control], input=b"quit\n", env=environment, timeout=_MPS_SECONDS)
            daemon.terminate()

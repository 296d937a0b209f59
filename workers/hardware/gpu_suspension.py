"""Whether this node can suspend jobs that use GPUs. Only its own trial turns that on."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import structlog

from mlsched.local.home import Home
from mlsched.model.environment import inheritable
from mlsched.model.node import GpuSlot

from ..supervisor.process_tree import BOOT_ID
from .nvml import Nvml

log = structlog.get_logger()

#: Below `node_timeout`, as the node sends no heartbeat meanwhile.
_TRIAL_SECONDS = 15.0


def _environment() -> dict[str, str]:
    """The node's variables without its credentials. CUDA must see every GPU."""
    return {n: v for n, v in inheritable(os.environ).items() if n != "CUDA_VISIBLE_DEVICES"}


def run_trial(gpu_uuid: str) -> dict[str, Any]:
    command = [sys.executable, "-m", f"{__package__}.cuda_trial", gpu_uuid]
    with subprocess.Popen(
        command,
        env=_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        process_group=0,
    ) as trial:
        try:
            printed = trial.communicate(timeout=_TRIAL_SECONDS)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            os.killpg(trial.pid, signal.SIGKILL)
            printed = f"its trial took over {_TRIAL_SECONDS:g}s"
    last_line = printed.strip().rpartition("\n")[2]
    return {"problem": last_line} if trial.returncode else dict(json.loads(last_line))


def idle_gpu(nvml: Nvml, gpus: Sequence[GpuSlot], taken: Collection[str] = ()) -> str | None:
    """A real, whole GPU on which a trial would disturb nobody."""
    free = (gpu.uuid for gpu in gpus if gpu.uuid not in taken and not gpu.is_slice)
    samples = ((uuid, nvml.sample(uuid)) for uuid in free if uuid in {g.uuid for g in nvml.gpus})
    return next((uuid for uuid, found in samples if not (found.processes or found.error)), None)


class GpuSuspension:
    def __init__(self, nvml: Nvml, gpus: Sequence[GpuSlot], home: Home) -> None:
        self._nvml, self._gpus, self._home = nvml, gpus, home
        # A success holds until the machine restarts, so that a node which comes back with all its
        # GPUs busy can still resume jobs.
        earlier = home.read("gpu-suspension") or {}
        self._found = earlier if earlier.get("boot") == BOOT_ID else None

    @property
    def problem(self) -> str | None:
        if self._found is None:
            return "no GPU has been idle for a trial" if self._nvml.gpus else "NVML shows no GPU"
        return self._found.get("problem")

    @property
    def tool(self) -> tuple[list[str], dict[str, str]] | None:
        """The command and the environment with which supervisors move GPU memory."""
        if self._found is None or self.problem:
            return None
        module = f"{__package__}.cuda_checkpoint"
        return [sys.executable, "-m", module, str(self._found["unified_bytes"])], _environment()

    def try_once(self, taken: Collection[str]) -> None:
        if self._found is None and (uuid := idle_gpu(self._nvml, self._gpus, taken)):
            self._found = run_trial(uuid)
            log.info("tried GPU suspension", works=not self.problem, problem=self.problem)
            if not self.problem:
                with suppress(OSError):
                    self._home.write("gpu-suspension", self._found | {"boot": BOOT_ID})

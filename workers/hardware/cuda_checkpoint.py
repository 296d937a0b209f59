"""A program that moves a process's GPU memory to the host and back, by NVIDIA's checkpoint API.

    python -m mlsched_workers.hardware.cuda_checkpoint UNIFIED_BYTES suspend|resume PID...

Supervisors run it on frozen tasks. Each line that it prints says how things stand, so the last one
holds even if it is killed.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pynvml
from cuda.bindings import driver

from mlsched.model import wording

#: The first driver with the checkpoint API, as NVML numbers CUDA's versions.
OLDEST_CUDA = 12080
_LOCK_MILLISECONDS = 10_000
#: Host memory that must be left after the copy.
_SPARE_BYTES = 1 << 30
_STATES = driver.CUprocessState


class Refused(Exception):
    pass


def call(name: str, *arguments: object) -> Any:
    """Call CUDA's driver API, and return the first result if there is one."""
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise Refused(f"{name} failed with {status.name}")
    return results[0] if results else None


def gpu_use(pids: list[int]) -> dict[int, list[int]]:
    """For each of these processes that computes on GPUs, the bytes that it has on each."""
    pynvml.nvmlInit()
    found: dict[int, list[int]] = {}
    for card in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
        if any(each.pid in pids for each in pynvml.nvmlDeviceGetGraphicsRunningProcesses(card)):
            raise Refused("it draws on a GPU, and only CUDA's state can be saved")
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
            if process.pid in pids:
                found.setdefault(process.pid, []).append(process.usedGpuMemory or 0)
    return found


def _mappings(pid: int) -> list[tuple[int, str]]:
    """The size and the path of each file that the process has mapped."""
    lines = (line.split(None, 5) for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines())
    spans = ((line[0].split(b"-"), os.fsdecode(line[5])) for line in lines if len(line) == 6)
    return [(int(end, 16) - int(start, 16), path) for (start, end), path in spans]


def unified_bytes(pid: int) -> int:
    """What the process has mapped of the unified-memory device. Every context has a little."""
    return sum(size for size, path in _mappings(pid) if path.endswith("/nvidia-uvm"))


def _probe(users: dict[int, list[int]], usual_unified_bytes: int) -> int:
    """Return the one process to checkpoint, or raise if that might break it."""
    if len(users) > 1:
        raise Refused("several of its processes use GPUs, perhaps through NCCL or CUDA IPC")
    ((pid, sizes),) = users.items()
    paths = [path for _, path in _mappings(pid)]
    if any("/nccl-" in path or ("/libnccl" in path and len(sizes) > 1) for path in paths):
        raise Refused("it may use NCCL, which hangs after a suspension")
    if unified_bytes(pid) > usual_unified_bytes * len(sizes):
        raise Refused("it uses CUDA's managed memory, which cannot be saved")
    if sum(sizes) + _SPARE_BYTES > psutil.virtual_memory().available:
        raise Refused(f"the host has no room for its {wording.size(sum(sizes) >> 20)} on GPUs")
    return pid


def _say(pid: int | None, problem: str = "", is_broken: bool = False) -> None:
    """`pid` is the process that needs `resume` before it can use its GPU again."""
    print(json.dumps({"pid": pid, "problem": problem, "is_broken": is_broken}), flush=True)


def _restore(pid: int) -> None:
    """Bring the process back from whichever state it is in."""
    if call("cuCheckpointProcessGetState", pid) == _STATES.CU_PROCESS_STATE_CHECKPOINTED:
        call("cuCheckpointProcessRestore", pid, None)
    if call("cuCheckpointProcessGetState", pid) != _STATES.CU_PROCESS_STATE_RUNNING:
        call("cuCheckpointProcessUnlock", pid, None)


def suspend(pids: list[int], usual_unified_bytes: int) -> None:
    if not (users := gpu_use(pids)):
        _say(None)
        return
    pid = _probe(users, usual_unified_bytes)
    call("cuInit", 0)
    os.kill(pid, signal.SIGCONT)  # one of its own threads does the copying
    _say(pid, "the copy of its GPU memory did not finish")
    try:
        lock = driver.CUcheckpointLockArgs()
        lock.timeoutMs = _LOCK_MILLISECONDS
        call("cuCheckpointProcessLock", pid, lock)
        call("cuCheckpointProcessCheckpoint", pid, None)
        if gpu_use([pid]):
            raise Refused("it was still on its GPU after the copy")
    except (Refused, pynvml.NVMLError) as refusal:
        resume(pid, str(refusal))
    else:
        _say(pid)


def resume(pid: int, problem: str = "") -> None:
    if not psutil.pid_exists(pid):
        _say(None, problem)
        return
    call("cuInit", 0)
    os.kill(pid, signal.SIGCONT)
    try:
        _restore(pid)
    except Refused as refusal:
        state = None
        with suppress(Refused):
            state = call("cuCheckpointProcessGetState", pid)
        _say(pid, problem or str(refusal), is_broken=state == _STATES.CU_PROCESS_STATE_FAILED)
    else:
        _say(None, problem)


def main(usual_unified_bytes: str, action: str, *words: str) -> None:
    pids = list(map(int, words))
    try:
        suspend(pids, int(usual_unified_bytes)) if action == "suspend" else resume(pids[0])
    except (Refused, pynvml.NVMLError, RuntimeError, OSError) as error:
        _say(None if action == "suspend" else pids[0], str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])

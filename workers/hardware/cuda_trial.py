"""A program that tries out GPU suspension on a process of its own, on an idle GPU.

    python -m mlsched_workers.hardware.cuda_trial GPU_UUID

It prints JSON: the `problem`, or else the `unified_bytes` that a plain context maps.
"""

import json
import os
import signal
import subprocess
import sys

import pynvml
from cuda.bindings import driver

from . import cuda_checkpoint
from .cuda_checkpoint import OLDEST_CUDA, Refused, call, gpu_use, unified_bytes

_BYTES = 1 << 20


def _be_suspended() -> None:
    """Keep a pattern on the GPU. Each step waits for a line of input, and answers with one."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0)))
    pattern, found = os.urandom(_BYTES), bytearray(_BYTES)
    call("cuMemcpyHtoD", address := call("cuMemAlloc", _BYTES), pattern, _BYTES)
    input("ready\n")
    call("cuMemcpyDtoH", found, address, _BYTES)
    input("intact\n" if found == pattern else "changed\n")
    call("cuMemAllocManaged", _BYTES, driver.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL.value)
    input("managed\n")


def _run_tool(usual_bytes: int, action: str, pid: int) -> None:
    os.kill(pid, signal.SIGSTOP)
    command = [sys.executable, "-m", cuda_checkpoint.__name__, str(usual_bytes), action, str(pid)]
    lines = subprocess.run(command, stdout=subprocess.PIPE).stdout.splitlines()
    if problem := json.loads(lines[-1])["problem"] if lines else "the tool for GPUs crashed":
        raise Refused(problem)


def _try(subject: subprocess.Popen[str]) -> int:
    def expect(answer: str, problem: str) -> None:
        assert subject.stdout
        if answer != "ready":
            print(file=subject.stdin, flush=True)
        if subject.stdout.readline().strip() != answer:
            raise Refused(problem)

    expect("ready", "a trial process could not use the GPU")
    if not gpu_use([subject.pid]):
        raise Refused("NVML does not show which process uses a GPU, as in a container")
    usual_bytes = unified_bytes(subject.pid)
    _run_tool(usual_bytes, "suspend", subject.pid)
    _run_tool(usual_bytes, "resume", subject.pid)
    expect("intact", "a trial process's GPU memory did not come back intact")
    usual_bytes = max(usual_bytes, unified_bytes(subject.pid))
    expect("managed", "a trial process could not use the GPU after it was resumed")
    if unified_bytes(subject.pid) <= usual_bytes:
        raise Refused("managed memory, which cannot be saved, cannot be detected here")
    return usual_bytes


def trial(gpu_uuid: str) -> int:
    pynvml.nvmlInit()
    if pynvml.nvmlSystemGetCudaDriverVersion() < OLDEST_CUDA:
        raise Refused("it needs NVIDIA's driver 570 or later")
    call("cuInit", 0)
    with subprocess.Popen(
        [sys.executable, "-m", __spec__.name],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu_uuid},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as subject:
        try:
            return _try(subject)
        finally:
            subject.kill()


def main(gpu_uuid: str) -> None:
    try:
        print(json.dumps({"unified_bytes": trial(gpu_uuid)}))
    except (Refused, pynvml.NVMLError, RuntimeError, OSError) as error:
        print(json.dumps({"problem": str(error)}))


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else _be_suspended()

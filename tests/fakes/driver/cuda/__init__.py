"""CUDA's driver on a machine without GPUs: the real `cuda-bindings`, with a few calls replaced.

Each process's context is a file beside FAKE_NVML's. The checkpoint calls keep
their documented states and errors. `faults.json` there names calls that are to fail.
"""

import json
import mmap
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent.parent]
del sys.modules["cuda"]
from cuda.bindings import driver  # noqa: E402

FOLDER = Path(os.environ["FAKE_NVML"]).parent
_memory, _mapped, _is_ready = {}, [], []


class Failure(Exception):
    pass


def _read(pid):
    try:
        return json.loads((FOLDER / f"context-{pid}.json").read_text())
    except FileNotFoundError:
        raise Failure("INVALID_VALUE") from None


def _write(context):
    (draft := FOLDER / f"draft-{os.getpid()}").write_text(json.dumps(context))
    draft.replace(FOLDER / f"context-{context['pid']}.json")


def _faults():
    path = FOLDER / "faults.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _map_unified(size):
    with (FOLDER / "nvidia-uvm").open("a+b") as device:
        device.truncate(1 << 22)
        _mapped.append(mmap.mmap(device.fileno(), size))


def _call(function):
    def checked(*arguments):
        try:
            if not (_is_ready or function.__name__ == "cuInit"):
                raise Failure("NOT_INITIALIZED")
            if fault := _faults().get(function.__name__):
                if fault == "FAILED":
                    _write(_read(arguments[0]) | {"state": "FAILED"})
                raise Failure("UNKNOWN" if fault == "FAILED" else fault)
            return driver.CUresult.CUDA_SUCCESS, *(function(*arguments) or ())
        except Failure as failure:
            return (getattr(driver.CUresult, f"CUDA_ERROR_{failure}"),)

    assert hasattr(driver, function.__name__)
    setattr(driver, function.__name__, checked)


def _move(pid, before, after):
    if (context := _read(pid))["state"] != before:
        raise Failure("ILLEGAL_STATE")
    if "State:\tT" in Path(f"/proc/{pid}/status").read_text():
        raise Failure("NOT_READY")  # a thread of the process has to answer
    _write(context | {"state": after})


def _await_unlock():
    while _read(os.getpid())["state"] != "RUNNING":
        os.sched_yield()


def _visible():
    """The position and the UUID of each card in CUDA_VISIBLE_DEVICES."""
    cards = enumerate(json.loads(Path(os.environ["FAKE_NVML"]).read_text()))
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
    return [(n, card["uuid"]) for n, card in cards if {str(n), card["uuid"]} & set(names)]


@_call
def cuDeviceGetCount():
    return [len(_visible())]


@_call
def cuDeviceGetUuid(device):
    assert len(driver.CUuuid().bytes) == 16
    return [SimpleNamespace(bytes=UUID(_visible()[0][1].removeprefix("GPU-")).bytes)]


@_call
def cuInit(flags):
    _is_ready.append(True)


@_call
def cuDeviceGet(ordinal):
    return [driver.CUdevice(ordinal)]


@_call
def cuDevicePrimaryCtxRetain(device):
    _write({"pid": os.getpid(), "mib": 700, "state": "RUNNING", "card": _visible()[0][0]})
    _map_unified(1 << 21)
    return [driver.CUcontext(1)]


@_call
def cuCtxSetCurrent(context):
    pass


@_call
def cuMemAlloc(size):
    _write((context := _read(os.getpid())) | {"mib": context["mib"] + (size >> 20)})
    return [driver.CUdeviceptr(len(_memory) + 1)]


@_call
def cuMemAllocManaged(size, flags):
    _map_unified(size)
    return [driver.CUdeviceptr(0)]


@_call
def cuMemcpyHtoD(address, data, size):
    _await_unlock()
    _memory[int(address)] = bytes(data)


@_call
def cuMemcpyDtoH(buffer, address, size):
    _await_unlock()
    buffer[:] = bytes(size) if _faults().get("forgets") else _memory[int(address)]


@_call
def cuCheckpointProcessGetState(pid):
    return [getattr(driver.CUprocessState, f"CU_PROCESS_STATE_{_read(pid)['state']}")]


@_call
def cuCheckpointProcessLock(pid, arguments):
    assert arguments.timeoutMs
    _move(pid, "RUNNING", "LOCKED")


@_call
def cuCheckpointProcessCheckpoint(pid, arguments):
    _move(pid, "LOCKED", "CHECKPOINTED")


@_call
def cuCheckpointProcessRestore(pid, arguments):
    _move(pid, "CHECKPOINTED", "LOCKED")


@_call
def cuCheckpointProcessUnlock(pid, arguments):
    _move(pid, "LOCKED", "RUNNING")

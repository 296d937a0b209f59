"""NVML on a machine without GPUs. The cards are read, at each call, from the file FAKE_NVML names.

Constants, structures and errors are the real module's. Like the driver, this refuses calls before
`nvmlInit`, lists cards in an order of its own, and lacks utilisation for MIG slices.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path

_elsewhere = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
_spec = importlib.machinery.PathFinder.find_spec("pynvml", _elsewhere)
real = importlib.util.module_from_spec(_spec)
_saved, sys.modules["pynvml"] = sys.modules.get("pynvml"), real  # it looks itself up while loading
_spec.loader.exec_module(real)
sys.modules.update({"pynvml": _saved} if _saved else {})

RESERVED_MIB = 300
_ready = False


def __getattr__(name):
    if name.startswith("nvml") and callable(getattr(real, name)):
        raise NotImplementedError(f"the fake lacks {name}")
    return getattr(real, name)


def _cards():
    if not _ready:
        raise real.NVMLError(real.NVML_ERROR_UNINITIALIZED)
    cards = json.loads(Path(os.environ["FAKE_NVML"]).read_text())
    # The contexts that the fake CUDA driver has made.
    for path in Path(os.environ["FAKE_NVML"]).parent.glob("context-*.json"):
        context = json.loads(path.read_text())
        if context["state"] != "CHECKPOINTED" and Path(f"/proc/{context['pid']}/exe").exists():
            cards[context.get("card", 0)].setdefault("processes", []).append(context)
    return cards


def _device(handle):
    card = _cards()[handle[0]]
    if card.get("lost"):
        raise real.NVMLError(real.NVML_ERROR_GPU_IS_LOST)
    return card["mig"][handle[1]] if len(handle) > 1 else card


def _processes(handle, kind):
    return [
        real.nvmlFriendlyObject({"pid": p["pid"], "usedGpuMemory": p["mib"] and p["mib"] << 20})
        for p in _device(handle).get("processes", [])
        if p.get("kind", "compute") == kind
    ]


def nvmlInit():
    global _ready
    if (broken := Path(os.environ["FAKE_NVML"]).with_suffix(".broken")).exists():
        raise real.NVMLError(int(broken.read_text()))
    _ready = True


def nvmlSystemGetCudaDriverVersion():
    return _cards()[0].get("cuda", 12040)


def nvmlSystemGetDriverVersion():
    return "570.00" if nvmlSystemGetCudaDriverVersion() >= 12080 else "550.00"


def nvmlDeviceGetCount():
    return len(_cards())


def nvmlDeviceGetHandleByIndex(index):
    if not 0 <= index < len(_cards()):
        raise real.NVMLError(real.NVML_ERROR_INVALID_ARGUMENT)
    _device((index,))
    return (index,)


def nvmlDeviceGetUUID(handle):
    return _device(handle)["uuid"]


def nvmlDeviceGetMinorNumber(handle):
    if "minor" not in _device(handle):  # as under WSL
        raise real.NVMLError(real.NVML_ERROR_NOT_SUPPORTED)
    return _device(handle)["minor"]


def nvmlDeviceGetName(handle):
    return _device(handle).get("name", "NVIDIA Fake")


def nvmlDeviceGetCudaComputeCapability(handle):
    if "capability" not in _device(handle):
        raise real.NVMLError(real.NVML_ERROR_NOT_SUPPORTED)
    return tuple(_device(handle)["capability"])


def nvmlDeviceGetPciInfo(handle):
    return real.nvmlPciInfo_t(busId=b"00000000:%02X:00.0" % _device(handle)["bus"])


def nvmlDeviceGetMemoryInfo(handle, version=None):
    device = _device(handle)
    used = sum(p["mib"] or 0 for p in device.get("processes", [])) + device.get("unlisted_mib", 0)
    total, free = (device["mib"] + RESERVED_MIB) << 20, (device["mib"] - used) << 20
    if not version:
        return real.c_nvmlMemory_t(total=total, free=free, used=total - free)
    return real.c_nvmlMemory_v2_t(
        version=version, total=total, reserved=RESERVED_MIB << 20, free=free, used=used << 20
    )


def nvmlDeviceGetUtilizationRates(handle):
    if len(handle) > 1:
        raise real.NVMLError(real.NVML_ERROR_NOT_SUPPORTED)
    busy = _device(handle).get("percent", 90)
    return real.c_nvmlUtilization_t(gpu=busy if _processes(handle, "compute") else 0)


def nvmlDeviceGetComputeRunningProcesses(handle):
    return _processes(handle, "compute")


def nvmlDeviceGetGraphicsRunningProcesses(handle):
    return _processes(handle, "graphics")


def nvmlDeviceGetTotalEccErrors(handle, errorType, counterType):
    if "ecc" not in _device(handle):
        raise real.NVMLError(real.NVML_ERROR_NOT_SUPPORTED)
    return _device(handle)["ecc"]


def nvmlEventSetCreate():
    return {"seen": 0}


def nvmlDeviceRegisterEvents(handle, eventTypes, eventSet):
    eventSet |= {"handle": handle, "seen": len(_device(handle).get("xids", []))}


def nvmlEventSetWait_v2(eventSet, timeoutms):
    if not (new := _device(eventSet["handle"]).get("xids", [])[eventSet["seen"] :]):
        raise real.NVMLError(real.NVML_ERROR_TIMEOUT)
    eventSet["seen"] += 1
    return real.c_nvmlEventData_t(eventType=real.nvmlEventTypeXidCriticalError, eventData=new[0])


def nvmlDeviceGetMigMode(device):
    if "mig" not in _device(device):
        raise real.NVMLError(real.NVML_ERROR_NOT_SUPPORTED)
    return [real.NVML_DEVICE_MIG_ENABLE, real.NVML_DEVICE_MIG_ENABLE]


def nvmlDeviceGetMaxMigDeviceCount(device):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(device, index):
    if index >= len(_device(device)["mig"]):
        raise real.NVMLError(real.NVML_ERROR_NOT_FOUND)
    return (*device, index)

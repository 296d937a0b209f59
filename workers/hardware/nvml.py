"""GPUs, through NVML. They are known by UUID, and numbered in PCI bus order as CUDA will be."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pynvml

from mlsched.model import wording
from mlsched.model.node import GpuSlot

T = TypeVar("T")
#: Xid errors that are caused by a program's bug, and do not mean that the card is faulty.
_PROGRAMS_XIDS = {13, 31, 43, 45, 68, 109}
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


class GpuProcess(NamedTuple):
    pid: int
    mem_mib: int | None


class GpuSample(NamedTuple):
    used_mib: int = 0
    percent: int | None = None
    #: Compute processes only. Graphics processes, such as a desktop, are left out.
    processes: tuple[GpuProcess, ...] = ()
    error: str | None = None
    fault: str | None = None
    drawing_mib: int = 0


def _optional(query: Callable[[], T]) -> T | None:
    """Run a query that some cards, GPU drivers or pynvml versions lack. None if it fails."""
    try:
        return query()
    except (pynvml.NVMLError, AttributeError, TypeError, NotImplementedError):
        return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _memory(handle: Any) -> tuple[int, int]:
    """Total and used MiB, both without what the driver keeps for itself."""
    if info := _optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)):
        return (info.total - getattr(info, "reserved", 0)) >> 20, info.used >> 20
    try:
        info = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:  # memory shared with the CPU
            return 0, 0
        raise
    return info.total >> 20, info.used >> 20


def _numa(bus_id: str) -> int | None:
    # NVML writes the domain with eight digits, and sysfs with four.
    try:
        node = int(Path(f"/sys/bus/pci/devices/{bus_id[-12:].lower()}/numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def _mig_slices(card: Any) -> list[Any] | None:
    """Return the card's MIG slices, or None if it is not in MIG mode."""
    mode = _optional(lambda: pynvml.nvmlDeviceGetMigMode(card))
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None

    def slice_at(index: int) -> Any:
        return _optional(lambda: pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))

    handles = map(slice_at, range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)))
    return [handle for handle in handles if handle is not None]


def _watch_xids(handle: Any) -> Any:
    events = pynvml.nvmlEventSetCreate()
    pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
    return events


def visible(gpus: list[GpuSlot], visible_list: str | None) -> list[GpuSlot]:
    """Apply a CUDA_VISIBLE_DEVICES. As in CUDA, the list ends at its first invalid entry."""
    if visible_list is None:
        return gpus
    chosen: list[GpuSlot] = []
    for entry in map(str.strip, visible_list.split(",")):
        if entry.isdecimal():
            matches = [gpu for gpu in gpus if gpu.index == int(entry)]
        else:
            matches = [gpu for gpu in gpus if len(entry) > 4 and gpu.uuid.startswith(entry)]
        if not matches or (len(matches) > 1 and not entry.isdecimal()):
            break
        chosen += [gpu for gpu in matches if gpu not in chosen]
    return chosen


class Nvml:
    def __init__(self) -> None:
        self.gpus: list[GpuSlot] = []
        #: Why GPUs, or some of them, cannot be seen.
        self.problem: str | None = None
        self.lacks_driver = False
        #: By UUID. The numbers in their names are not in the order of the bus.
        self.device_files: dict[str, Path] = {}
        self._handles: dict[str, Any] = {}
        self._xid_events: dict[str, Any] = {}
        self._faults: dict[str, str] = {}
        self._missing: set[str] = set()
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self.problem, self.lacks_driver = str(error), error.value in _NO_DRIVER
            return
        for index, (bus_id, card) in enumerate(self._cards(count)):
            try:
                slices = _mig_slices(card)
                for handle in [card] if slices is None else slices:
                    self._add(index, card, handle, _numa(bus_id))
            except pynvml.NVMLError as error:
                self.problem = f"GPU {index}: {error}"

    def _cards(self, count: int) -> list[tuple[str, Any]]:
        cards = []
        for position in range(count):
            try:
                card = pynvml.nvmlDeviceGetHandleByIndex(position)
            except pynvml.NVMLError as error:
                self.problem = f"GPU {position}: {error}"
                continue
            bus_id = _optional(lambda card=card: pynvml.nvmlDeviceGetPciInfo(card).busId)  # type: ignore[misc]
            cards.append((_text(bus_id or ""), card))
        return sorted(cards, key=lambda entry: entry[0].lower())

    def _add(self, index: int, card: Any, handle: Any, numa: int | None) -> None:
        uuid = _text(pynvml.nvmlDeviceGetUUID(handle))
        name = _text(pynvml.nvmlDeviceGetName(handle))
        version = _optional(lambda: pynvml.nvmlDeviceGetCudaComputeCapability(card))
        capability = ".".join(map(str, version or ()))
        self.gpus.append(GpuSlot(index, uuid, name, _memory(handle)[0], numa, capability))
        self._handles[uuid] = handle
        if (minor := _optional(lambda: pynvml.nvmlDeviceGetMinorNumber(card))) is not None:
            self.device_files[uuid] = Path(f"/dev/nvidia{minor}")

    def expect(self, earlier: list[GpuSlot]) -> None:
        """While NVML fails, keep listing the GPUs seen earlier, since jobs may be on them."""
        missing = [gpu for gpu in earlier if self.problem and gpu.uuid not in self._handles]
        self.gpus = sorted([*self.gpus, *missing], key=lambda gpu: gpu.index)
        self._missing = {gpu.uuid for gpu in missing}

    def has_recovered(self) -> bool:
        """Whether a restart of the node would find GPUs that this process cannot see."""
        is_awaited = self.problem and (self._missing or not self.lacks_driver)
        return bool(is_awaited and Nvml()._handles.keys() - self._handles.keys())

    def _fault(self, uuid: str, handle: Any) -> str | None:
        if uuid not in self._xid_events:
            self._xid_events[uuid] = _optional(lambda: _watch_xids(handle))
        while (events := self._xid_events[uuid]) and (
            event := _optional(lambda: pynvml.nvmlEventSetWait_v2(events, 0))
        ):
            if event.eventData not in _PROGRAMS_XIDS:
                self._faults[uuid] = f"it had Xid error {event.eventData} at {time.ctime()}"
        kind = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        count = _optional(lambda: pynvml.nvmlDeviceGetTotalEccErrors(handle, *kind))
        ecc = count and f"it has had {wording.count(count, 'uncorrectable ECC error')}"
        return " and ".join(filter(None, (self._faults.get(uuid), ecc))) or None

    def sample(self, uuid: str) -> GpuSample:
        if uuid in self._missing:
            return GpuSample(error=f"NVML does not show it: {self.problem}")
        if (handle := self._handles.get(uuid)) is None:
            return GpuSample()  # declared, and not seen by NVML
        try:
            used_mib = _memory(handle)[1]
        except pynvml.NVMLError as error:
            return GpuSample(error=str(error))
        running = _optional(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle)) or ()
        drawing = _optional(lambda: pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle)) or ()
        return GpuSample(
            used_mib,
            _optional(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
            tuple(GpuProcess(p.pid, p.usedGpuMemory and p.usedGpuMemory >> 20) for p in running),
            fault=self._fault(uuid, handle),
            drawing_mib=sum(p.usedGpuMemory or 0 for p in drawing) >> 20,
        )

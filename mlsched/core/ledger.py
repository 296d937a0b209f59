"""What is booked on one node, device by device."""

from collections import Counter

from mlsched.model.job import Allocation
from mlsched.model.members import Roster
from mlsched.model.node import Booked, GpuReading, Node

_NO_READING = GpuReading()


class Ledger:
    """Holdings by task key. It records what it is told; `conflict` says what may be added."""

    def __init__(self, node: Node, roster: Roster) -> None:
        self.node = node
        self.roster = roster
        self.holdings: dict[str, Allocation] = {}
        self._cpu_holders: Counter[int] = Counter()
        self._mem_mib = 0

    @property
    def name(self) -> str:
        return self.node.spec.name

    def copy(self) -> "Ledger":
        other = Ledger(self.node, self.roster)
        other.holdings = dict(self.holdings)
        other._cpu_holders = self._cpu_holders.copy()
        other._mem_mib = self._mem_mib
        return other

    def book(self, key: str, allocation: Allocation) -> None:
        self.holdings[key] = allocation
        self._cpu_holders.update(allocation.cpu_slots)
        self._mem_mib += allocation.mem_mib

    def release(self, key: str) -> None:
        allocation = self.holdings.pop(key)
        self._cpu_holders -= Counter(allocation.cpu_slots)
        self._mem_mib -= allocation.mem_mib

    def free_cpu_slots(self) -> list[int]:
        return [slot for slot in range(len(self.node.spec.cpus)) if slot not in self._cpu_holders]

    def free_mem_mib(self) -> int:
        return self.node.spec.mem_mib - self._mem_mib

    def gpu_holders(self, slot: int) -> dict[str, Allocation]:
        return {key: held for key, held in self.holdings.items() if slot in held.gpu_slots}

    def gpu_reading(self, slot: int) -> GpuReading:
        return self.node.reading.gpus.get(self.node.spec.gpus[slot].uuid, _NO_READING)

    def gpu_usable(self, slot: int) -> bool:
        reading = self.gpu_reading(slot)
        return not (reading.foreign or reading.error)

    def free_gpu_mem_mib(self, slot: int) -> int:
        """Each task counts with the larger of what it booked and what it was seen to use."""
        gpu = self.node.spec.gpus[slot]
        free = gpu.mem_mib - self.gpu_reading(slot).other_mib
        for key, held in self.gpu_holders(slot).items():
            if held.gpu_mem_mib is None:
                return 0
            usage = self.node.reading.tasks.get(key)
            free -= max(held.gpu_mem_mib, usage.gpu_mem_mib.get(gpu.uuid, 0) if usage else 0)
        return free

    def gpu_has_room(self, slot: int, gpu_mem_mib: int | None) -> bool:
        # Sharing needs a known size, so a GPU without one goes to one task at a time.
        if gpu_mem_mib is None or not self.node.spec.gpus[slot].mem_mib:
            return not self.gpu_holders(slot)
        return self.free_gpu_mem_mib(slot) >= gpu_mem_mib

    def conflict(self, wanted: Allocation) -> str | None:
        """Why booking `wanted` would overbook this node, if it would."""
        cpus, gpus = set(wanted.cpu_slots), set(wanted.gpu_slots)
        if len(cpus) < len(wanted.cpu_slots) or len(gpus) < len(wanted.gpu_slots):
            return "names a device twice"
        if not cpus.issubset(self.free_cpu_slots()):
            return "takes a core that is not free"
        if wanted.mem_mib and wanted.mem_mib > self.free_mem_mib():
            return "takes more memory than is free"
        for slot in gpus:
            exists = 0 <= slot < len(self.node.spec.gpus)
            if not (
                exists and self.gpu_usable(slot) and self.gpu_has_room(slot, wanted.gpu_mem_mib)
            ):
                return "takes a GPU that is not free"
        return None

    def totals(self) -> Booked:
        gpus = {slot for held in self.holdings.values() for slot in held.gpu_slots}
        return Booked(len(self._cpu_holders), len(gpus), self._mem_mib, len(self.holdings))

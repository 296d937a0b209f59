"""What is booked on one node, device by device."""

from collections.abc import Iterable, Mapping

from mlsched.model.cache import CacheDomain, CacheShare
from mlsched.model.job import Allocation
from mlsched.model.members import Roster
from mlsched.model.node import Booked, GpuReading, Node, NodeSpec

_NO_READING = GpuReading()


class NodeInfo:
    """A node's allocations by task key. `book` checks nothing, so ask `conflict` first."""

    __slots__ = (
        "_cpus",
        "_gpus",
        "_mem_mib",
        "allocations",
        "name",
        "node",
        "now",
        "roster",
        "suspended",
        "uniform",
    )

    def __init__(self, node: Node, roster: Roster) -> None:
        self.node = node
        self.name = node.spec.name
        self.roster = roster
        #: The time of the latest pass, if the node has bookings.
        self.now = 0.0
        self.allocations: dict[str, Allocation] = {}
        #: How many of the allocations are of suspended tasks.
        self.suspended = 0
        #: Whether its cores are all alike, and its GPUs too, so that any will do.
        self.uniform = is_uniform(node.spec)
        # How many allocations use each booked slot.
        self._cpus: dict[int, int] = {}
        self._gpus: dict[int, int] = {}
        self._mem_mib = 0

    def copy(self) -> "NodeInfo":
        other = object.__new__(NodeInfo)
        other.node, other.name, other.roster = self.node, self.name, self.roster
        other.allocations, other.uniform = self.allocations.copy(), self.uniform
        other._cpus, other._gpus = self._cpus.copy(), self._gpus.copy()
        other._mem_mib, other.suspended, other.now = self._mem_mib, self.suspended, self.now
        return other

    def book(self, key: str, allocation: Allocation) -> None:
        self.allocations[key] = allocation
        for slot in allocation.cpu_slots:
            self._cpus[slot] = self._cpus.get(slot, 0) + 1
        for slot in allocation.gpu_slots:
            self._gpus[slot] = self._gpus.get(slot, 0) + 1
        self._mem_mib += allocation.mem_mib
        self.suspended += allocation.resumes_as is not None

    def release(self, key: str) -> None:
        allocation = self.allocations.pop(key)
        for held, slots in (self._cpus, allocation.cpu_slots), (self._gpus, allocation.gpu_slots):
            for slot in slots:
                if others := held.pop(slot) - 1:
                    held[slot] = others
        self._mem_mib -= allocation.mem_mib
        self.suspended -= allocation.resumes_as is not None

    def lent_gpu_slots(self) -> set[int]:
        """The GPUs that suspended tasks will need again."""
        needs = (held.resumes_as for held in self.allocations.values() if held.resumes_as)
        return {slot for need in needs for slot in need.gpu_slots}

    def spare(self) -> tuple[int, int]:
        """The number of idle GPUs and of free cores."""
        spec = self.node.spec
        return len(spec.gpus) - len(self._gpus), len(spec.cpus) - len(self._cpus)

    def free_cpu_slots(self) -> list[int]:
        return [slot for slot in range(len(self.node.spec.cpus)) if slot not in self._cpus]

    def idle_gpu_slots(self) -> list[int]:
        return [slot for slot in range(len(self.node.spec.gpus)) if slot not in self._gpus]

    def free_mem_mib(self) -> int:
        return self.node.spec.mem_mib - self._mem_mib

    def available_mem_mib(self) -> int:
        """The free memory, less the measured use of tasks that have booked none."""
        used = self.node.reading.tasks
        unbooked = (
            key for key in used if key in self.allocations and not self.allocations[key].mem_mib
        )
        return self.free_mem_mib() - sum(used[key].mem_mib for key in unbooked)

    def gpu_holders(self, slot: int) -> dict[str, Allocation]:
        return {key: held for key, held in self.allocations.items() if slot in held.gpu_slots}

    def gpu_reading(self, slot: int) -> GpuReading:
        return self.node.reading.gpus.get(self.node.spec.gpus[slot].uuid, _NO_READING)

    def gpu_usable(self, slot: int) -> bool:
        reading = self.gpu_reading(slot)
        is_closed = self.node.quarantine(self.node.spec.gpus[slot].uuid)
        return not (reading.foreign or reading.error or is_closed)

    def free_gpu_mem_mib(self, slot: int) -> int:
        """The GPU's unbooked memory; 0 if a task is over its booking, to protect that task."""
        gpu = self.node.spec.gpus[slot]
        free = gpu.mem_mib - self.gpu_reading(slot).other_mib
        for key, held in self.gpu_holders(slot).items():
            if held.gpu_mem_mib is None:
                return 0
            usage = self.node.reading.tasks.get(key)
            if usage and usage.gpu_mem_mib.get(gpu.uuid, 0) > held.gpu_mem_mib:
                return 0
            free -= held.gpu_mem_mib
        return free

    def gpu_has_room(self, slot: int, gpu_mem_mib: int | None) -> bool:
        # Sharing needs a known size, so a GPU without one goes to one task at a time.
        if gpu_mem_mib is None or not self.node.spec.gpus[slot].mem_mib:
            return slot not in self._gpus
        return self.free_gpu_mem_mib(slot) >= gpu_mem_mib

    def _shares(self) -> list[CacheShare]:
        return [share for held in self.allocations.values() for share in held.caches]

    def spare_cache(self, domain: CacheDomain) -> CacheShare:
        """The domain's unbooked cache and bandwidth, and whether a job has it exclusively."""
        shares = [share for share in self._shares() if share.domain == domain.id]
        return CacheShare(
            domain.id,
            max(0, domain.bookable - sum(share.ways for share in shares)),
            max(0, domain.bandwidth - sum(share.bandwidth for share in shares)),
            any(share.alone for share in shares),
        )

    def partitions(self) -> int:
        """How many jobs have booked ways."""
        return sum(any(share.ways for share in held.caches) for held in self.allocations.values())

    def conflict(self, wanted: Allocation) -> str | None:
        """Why booking `wanted` would overbook this node, if it would."""
        spec, cpus, gpus = self.node.spec, set(wanted.cpu_slots), set(wanted.gpu_slots)
        if len(cpus) < len(wanted.cpu_slots) or len(gpus) < len(wanted.gpu_slots):
            return "names a device twice"
        for slot in cpus:
            if slot in self._cpus or not 0 <= slot < len(spec.cpus):
                return "takes a core that is not free"
        if wanted.mem_mib and wanted.mem_mib > self.available_mem_mib():
            return "takes more memory than is free"
        for slot in gpus:
            exists = 0 <= slot < len(spec.gpus)
            if not (
                exists and self.gpu_usable(slot) and self.gpu_has_room(slot, wanted.gpu_mem_mib)
            ):
                return "takes a GPU that is not free"
        for share in wanted.caches:
            spare = next((self.spare_cache(d) for d in spec.caches if d.id == share.domain), None)
            if not spare or share.ways > spare.ways or share.bandwidth > spare.bandwidth:
                return "takes cache or bandwidth that is not free"
        return None

    def totals(self) -> Booked:
        shares = self._shares() if self.node.spec.caches else ()
        ways, bandwidth = 0, 0
        for share in shares:
            ways, bandwidth = ways + share.ways, bandwidth + share.bandwidth
        devices = len(self._cpus), len(self._gpus)
        return Booked(*devices, self._mem_mib, len(self.allocations), ways, bandwidth)


def is_uniform(spec: NodeSpec) -> bool:
    one_thread_each = len({slot.core for slot in spec.cpus}) == len(spec.cpus)
    cpu_domains = {(slot.numa, slot.cache) for slot in spec.cpus}
    gpu_domains = {(gpu.numa, gpu.name, gpu.mem_mib) for gpu in spec.gpus}
    return one_thread_each and len(cpu_domains) <= 1 and len(gpu_domains) <= 1 and not spec.slices


def type_of(allocations: Iterable[Allocation], node_infos: Mapping[str, NodeInfo]) -> str | None:
    """The type of the first GPU in these allocations."""
    for each in allocations:
        types = node_infos[each.node].node.spec.gpu_types if each.node in node_infos else ()
        if each.gpu_slots and 0 <= each.gpu_slots[0] < len(types):
            return types[each.gpu_slots[0]]
    return None

"""A node: what it offers, and what it last measured."""

from enum import StrEnum

from msgspec import Struct, field

from mlsched.model.job import Usage


class CpuSlot(Struct, frozen=True, array_like=True):
    cpu: int
    #: Equal for hardware threads of one physical core.
    core: int
    numa: int = 0


class GpuSlot(Struct, frozen=True, omit_defaults=True):
    #: The device's number in PCI bus order.
    index: int
    uuid: str
    name: str
    #: 0 when unknown, for a GPU that was declared and that NVML does not show.
    mem_mib: int = 0
    numa: int | None = None

    @property
    def cuda_name(self) -> str:
        """What stands for it in CUDA_VISIBLE_DEVICES. Only a UUID can name a MIG slice."""
        return self.uuid if self.uuid.startswith("MIG-") else str(self.index)


class NodeSpec(Struct, frozen=True, omit_defaults=True):
    name: str
    cpus: tuple[CpuSlot, ...]
    mem_mib: int
    gpus: tuple[GpuSlot, ...] = ()
    labels: dict[str, str] = {}
    #: Equal on nodes that see the same folder of checkpoints.
    storage: str = ""
    oversubscribed: bool = False
    host: str = ""
    pid: int = 0


class ForeignProcess(Struct, frozen=True):
    """Something on a GPU that the queue did not put there."""

    pid: int | None
    user: str | None
    command: str | None
    mem_mib: int | None


class GpuReading(Struct, frozen=True, omit_defaults=True):
    used_mib: int = 0
    #: The part of `used_mib` that belongs to none of our tasks.
    other_mib: int = 0
    percent: int | None = None
    foreign: tuple[ForeignProcess, ...] = ()
    error: str | None = None


class Reading(Struct, frozen=True, omit_defaults=True):
    cpu_percent: float = 0
    mem_used_mib: int = 0
    #: By UUID.
    gpus: dict[str, GpuReading] = {}
    #: By task key.
    tasks: dict[str, Usage] = {}


class NodeState(StrEnum):
    UP = "up"
    #: It said that it was leaving.
    DOWN = "down"
    #: It fell silent. Its jobs may well be running.
    UNREACHABLE = "unreachable"


class Booked(Struct, frozen=True):
    cpus: int = 0
    gpus: int = 0
    mem_mib: int = 0
    tasks: int = 0


class Node(Struct):
    spec: NodeSpec
    state: NodeState
    seen_at: float
    reading: Reading = field(default_factory=Reading)
    booked: Booked = field(default_factory=Booked)

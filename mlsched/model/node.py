"""A node: what it offers, and what it last measured."""

from collections.abc import Iterable
from enum import StrEnum
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from mlsched.model import cards
from mlsched.model.cache import CacheDomain
from mlsched.model.job import Allocation, Usage

NODE_REVISION = 1
#: The Slurm partition that has every node.
MAIN_PARTITION = "main"
#: The name of a GPU that NVML does not show.
DECLARED = "declared"


class CpuSlot(Struct, frozen=True, array_like=True):
    cpu: int
    #: Equal for hardware threads of one physical core.
    core: int
    numa: int = 0
    #: The id of its last-level cache.
    cache: int = 0


class GpuSlot(Struct, frozen=True, omit_defaults=True):
    #: The device's number in PCI bus order.
    index: int
    uuid: str
    name: str
    #: 0 when unknown, for a GPU that was declared and that NVML does not show.
    mem_mib: int = 0
    numa: int | None = None
    #: CUDA's compute capability, such as `8.0`; empty when unknown.
    capability: str = ""

    @property
    def cuda_name(self) -> str:
        """The GPU's name in CUDA_VISIBLE_DEVICES. Only a UUID can name a MIG slice."""
        return self.uuid if self.is_slice else str(self.index)

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def is_declared(self) -> bool:
        return self.uuid.startswith("declared-")


class NodeSpec(Struct, frozen=True, omit_defaults=True, dict=True):
    name: str
    cpus: tuple[CpuSlot, ...]
    mem_mib: int
    gpus: tuple[GpuSlot, ...] = ()
    labels: dict[str, str] = {}
    #: Equal on nodes that see the same folder of checkpoints.
    storage: str = ""
    oversubscribed: bool = False
    host: str = ""
    #: Where other nodes reach it. Empty on Redis's own machine, which they know how to reach.
    address: str = ""
    pid: int = 0
    #: Equal on one machine until it reboots.
    machine: str = ""
    #: The Unix account that the node itself runs as.
    account: str = ""
    is_root: bool = False
    #: Whether it takes everyone's jobs although it is not root, or only one user's.
    trust_all: bool = False
    owner: str | None = None
    caches: tuple[CacheDomain, ...] = ()
    #: How many jobs can have a cache partition at once. With 0, ways are booked but not enforced.
    partitions: int = 0
    #: Whether its own trial has shown that it can suspend a job that uses a GPU.
    suspends_gpus: bool = False
    #: What the kernel enforces for it: the names of cgroup controllers, and `shm`.
    enforces: tuple[str, ...] = ()
    #: 0 for a node of the first release, which would pass over what it does not know of a job.
    revision: int = 0

    @cached_property
    def partitions_named(self) -> list[str]:
        """The Slurm partitions that it is in."""
        named = self.labels.get("partition", "").split(",")
        return list(dict.fromkeys([MAIN_PARTITION, *filter(None, named)]))

    @cached_property
    def features(self) -> list[str]:
        """For Slurm's constraints: its labels' values, or the name of one that only says yes."""
        labels = (each for each in self.labels.items() if each[0] != "partition")
        values = (k if v.lower() in ("", "1", "yes", "true") else v for k, v in labels)
        return list(dict.fromkeys(word for value in values for word in value.split(",") if word))

    @cached_property
    def tags(self) -> frozenset[str]:
        """What a selector can ask for."""
        return frozenset(
            [
                f"node={self.name}",
                *(f"partition={name}" for name in self.partitions_named),
                *(f"feature={name}" for name in self.features),
                *(f"feature={label}={value}" for label, value in self.labels.items()),
            ]
        )

    def matches(self, selector: Iterable[Iterable[str]]) -> bool:
        return all(
            any((tag.removeprefix("!") in self.tags) != (tag[:1] == "!") for tag in group)
            for group in selector
        )

    @cached_property
    def gpu_types(self) -> tuple[str, ...]:
        """The type of each GPU: NVML's name, or for a declared one the node's label `gpu`."""
        label = self.labels.get("gpu")
        return tuple(label if label and gpu.is_declared else gpu.name for gpu in self.gpus)

    @cached_property
    def has_mixed_gpus(self) -> bool:
        return len(set(self.gpu_types)) > 1

    def gpu_aliases(self, gpu_type: str) -> tuple[str, ...]:
        """The names of a type here. The label `gpu` is one, if the node has no other type."""
        label = self.labels.get("gpu")
        return (gpu_type, label) if label and not self.has_mixed_gpus else (gpu_type,)

    def is_gpu_type(self, slot: int, wanted: Iterable[str]) -> bool:
        names = self.gpu_aliases(self.gpu_types[slot])
        return any(cards.matches(each, name) for each in wanted for name in names)

    def with_only(self, wanted: Iterable[str]) -> "NodeSpec":
        """The node without its GPUs of other types."""
        gpus = (gpu for slot, gpu in enumerate(self.gpus) if self.is_gpu_type(slot, wanted))
        return replace(self, gpus=tuple(gpus))

    @cached_property
    def slices(self) -> int:
        return sum(gpu.is_slice for gpu in self.gpus)

    def cores_for_memory(self, mem_mib: int) -> int:
        """In shares and quotas, memory counts as the same part of the node's cores."""
        return mem_mib * len(self.cpus) // max(1, self.mem_mib)

    def cores_of(self, domain: int) -> int:
        return sum(slot.cache == domain for slot in self.cpus)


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
    #: The latest hardware fault that the GPU driver has reported.
    fault: str | None = None


class GpuHealth(Struct, omit_defaults=True):
    #: The latest consecutive jobs that failed quickly on this GPU, each with its family.
    failed: dict[str, str] = {}
    failed_at: float = 0.0
    #: Whether one of those families has done well on another GPU since.
    works_elsewhere: bool = False
    closed_for: str | None = None
    opens_at: float | None = None
    rests: int = 0


class Reading(Struct, frozen=True, omit_defaults=True):
    cpu_percent: float = 0
    mem_used_mib: int = 0
    #: By UUID.
    gpus: dict[str, GpuReading] = {}
    #: By task key.
    tasks: dict[str, Usage] = {}
    #: Why the node should get no jobs at present.
    problem: str | None = None
    #: The use of its busiest network link, and each task's part of that where it is known.
    net_percent: float = 0
    task_net_percent: dict[str, float] = {}
    #: What its tasks have been short of for a while: `cpu`, `memory`, `gpu` or `network`.
    contended: tuple[str, ...] = ()
    #: Why some ways that are booked are not enforced just now.
    partition_problem: str | None = None
    #: How busy each core is, in percent.
    cores: dict[int, int] = {}
    #: Why some of its GPUs may be missing.
    gpu_problem: str | None = None
    storage_free_mib: int | None = None


class NodeState(StrEnum):
    UP = "up"
    #: The node announced that it was shutting down.
    DOWN = "down"
    #: The node stopped reporting. Its jobs may still be running.
    UNREACHABLE = "unreachable"


class Booked(Struct, frozen=True):
    cpus: int = 0
    gpus: int = 0
    mem_mib: int = 0
    tasks: int = 0
    ways: int = 0
    bandwidth: int = 0


class Booking(Struct, frozen=True):
    """A span of time in which a node takes only one user's jobs, or without a user none."""

    id: str
    start_at: float
    end_at: float
    user: str | None = None
    reason: str = ""


class Node(Struct):
    spec: NodeSpec
    state: NodeState
    seen_at: float
    reading: Reading = field(default_factory=Reading)
    booked: Booked = field(default_factory=Booked)
    #: Why an admin has closed it to new jobs.
    drained: str | None = None
    #: Consecutive launches that failed through the node's fault, and the latest message.
    faults: int = 0
    fault: str | None = None
    rests_until: float = 0.0
    #: Tasks abandoned while the node was unreachable, kept until it confirms that they are gone.
    stale: dict[str, Allocation] = {}
    #: By UUID, for the GPUs that have had failures or faults.
    gpu_health: dict[str, GpuHealth] = {}
    #: The earliest first.
    bookings: tuple[Booking, ...] = ()

    def next_booking_of_others(self, user: str, now: float) -> Booking | None:
        return next((b for b in self.bookings if b.user != user and b.end_at > now), None)

    def quarantine(self, uuid: str) -> str | None:
        """Why the GPU is quarantined, or None."""
        return health.closed_for if (health := self.gpu_health.get(uuid)) else None

    def trouble(self, now: float) -> str | None:
        """Why the node gets no jobs although it is reachable, or None."""
        if self.reading.problem or now >= self.rests_until:
            return self.reading.problem
        return f"{self.faults} launches in a row failed: {self.fault}"


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "note", "problem"]
    detail: str
    remedy: str | None = None


class Folder(Struct):
    """What a job has left on a node's storage."""

    job: str
    path: str
    size_bytes: int
    changed_at: float
    #: Why it could not be deleted.
    error: str | None = None

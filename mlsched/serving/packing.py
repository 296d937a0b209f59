"""Models that are to share devices, and a plan for them. Shares are percent of one device."""

import math
import re
from collections.abc import Hashable
from typing import Annotated, Literal

from msgspec import Meta, Struct

Goal = Literal["cost", "goodput"]
#: The most clients that NVIDIA's MPS accepts.
MOST_ON_A_DEVICE = 48
MOST_KINDS, MOST_DEPLOYED = 32, 100
Name = Annotated[str, Meta(min_length=1, max_length=200)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Batch = Annotated[int, Meta(ge=1, le=100_000)]


class DeviceType(Struct, frozen=True, omit_defaults=True):
    name: Name
    price: Annotated[float, Meta(ge=0, le=1e12)]
    count: Annotated[int, Meta(ge=0)] | None = None
    #: By how many percent neighbours that fill the whole device slow a replica.
    interference: Annotated[float, Meta(ge=0, le=1000)] = 20.0


class ProfilePoint(Struct, frozen=True, array_like=True):
    """One way to run a model, with nothing else on the device."""

    device: Name
    batch: Batch
    latency_ms: Positive
    compute: Positive
    memory: Positive


class Demand(Struct, frozen=True, omit_defaults=True):
    name: Name
    rate: Positive
    slo_ms: Positive
    profile: tuple[ProfilePoint, ...]
    source: str = ""
    #: Replanning never provides for less than this. The default is `rate`.
    min_rate: Positive | None = None
    #: Equal for models that have many weights in common.
    kin: str = ""
    #: Changes when the model's file or weights do.
    stamp: int = 0
    #: By kind of device, the memory that a replica saves in an engine of its kin. Equal for them.
    merged_saving: dict[str, Annotated[float, Meta(ge=0)]] = {}

    def engine_key(self, device: str, batch: int, compute: float, latency_ms: float) -> Hashable:
        """Replicas of different models with one key always share an engine. None if it has none.

        Their batches take equally long, so that taking turns is no slower than sharing the device.
        """
        if not self.merged_saving.get(device):
            return None
        return self.kin, batch, compute, round(math.log(round(latency_ms, 3) + 1e-3, 1.05))


class Problem(Struct, frozen=True):
    # The bounds are checked when a stored problem is decoded, to limit the scheduler's work.
    devices: Annotated[tuple[DeviceType, ...], Meta(max_length=MOST_KINDS)]
    models: Annotated[tuple[Demand, ...], Meta(max_length=MOST_DEPLOYED)]
    goal: Goal = "cost"


class Replica(Struct, frozen=True):
    model: str
    device: str
    index: int
    batch: int
    compute: float
    memory: float
    #: The time for a batch to fill, and for it to run beside its neighbours.
    wait_ms: float
    latency_ms: float
    #: The requests a second that the plan counts on it to serve.
    rate: float


class Shortfall(Struct, frozen=True):
    model: str
    rate: float
    served: float
    cause: str
    #: Whether more devices would help.
    is_servable: bool = False
    #: If the target is the cause, the nearest target that could be met.
    nearest_slo_ms: float | None = None


class PackingPlan(Struct, frozen=True):
    cost: float = 0.0
    goodput: float = 0.0
    replicas: tuple[Replica, ...] = ()
    unserved: tuple[Shortfall, ...] = ()

    def by_device(self) -> dict[tuple[str, int], list[Replica]]:
        devices: dict[tuple[str, int], list[Replica]] = {}
        for replica in self.replicas:
            devices.setdefault((replica.device, replica.index), []).append(replica)
        return devices


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))


def is_called(full_name: str, name: str) -> bool:
    """Whether `full_name` has every word of `name`: `Tesla T4` is called `t4`, but not `t40`."""
    return bool(words := _words(name)) and words <= _words(full_name)


def is_core(name: str) -> bool:
    """Whether a kind of device is one core of a CPU. All others are GPUs."""
    words = _words(name)
    return bool(words & {"cpu", "cpus", "core", "cores"}) and not words & {"tensor", "cuda", "gpu"}

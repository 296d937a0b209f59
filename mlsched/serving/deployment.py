"""The records of a deployed plan, which has one job for its gateway and one for each device."""

import zlib

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from mlsched.serving.packing import Batch, Name, PackingPlan, Positive, Problem

#: The table in which the controller keeps each plan's `Rollout`, by the id of its gateway.
ROLLOUTS = "rollouts"


def digest(content: object) -> int:
    """A checksum of the content's JSON. It is always positive."""
    return zlib.crc32(msgspec.json.encode(content)) + 1


class Deployment(Struct, frozen=True):
    """The plan file that a user has applied."""

    problem: Problem
    #: Differs with each `plan --apply`.
    revision: int

    def for_gateway(self) -> "Deployment":
        """A copy without the profiles and sources, which are large and of no use to a gateway."""
        models = tuple(replace(model, profile=(), source="") for model in self.problem.models)
        return Deployment(replace(self.problem, models=models), self.revision)


class Hosted(Struct, frozen=True):
    name: Name
    source: str
    slo_ms: Positive
    batch: Batch
    stamp: int = 0

    @property
    def hung_seconds(self) -> float:
        """A batch that takes longer ends its engine."""
        return min(1e6, max(30, self.slo_ms / 10))


class EngineSpec(Struct, frozen=True):
    """One engine process. If it has several models, they are merged."""

    models: tuple[Hosted, ...]
    compute: Positive
    memory: Positive
    #: Tells apart engines that are otherwise alike.
    copy: int = 0


class Hosting(Struct, frozen=True):
    """The configuration of a device's job: the engines that it is to run."""

    #: The gateway's URL.
    url: str
    is_gpu: bool
    engines: tuple[EngineSpec, ...]
    #: The previous plan's engines, which stay until the new ones are ready on every device.
    leaving: tuple[EngineSpec, ...] = ()

    @property
    def revision(self) -> int:
        return digest(self.engines)


class Slot(Struct, omit_defaults=True):
    """One device, with its engines under the plan in force and under the pending rollout."""

    number: int
    kind: str
    running: tuple[EngineSpec, ...] = ()
    target: tuple[EngineSpec, ...] = ()
    job: str | None = None


class PendingRollout(Struct, frozen=True):
    """A plan whose replicas are starting, and what it was made from."""

    basis: Deployment
    rates: dict[str, float]
    plan: PackingPlan


class Rollout(Struct, omit_defaults=True):
    """The stored state of a deployment."""

    #: The revision of the last deployment that was attempted, whether or not it came into force.
    revision: int = 0
    #: The plan in force, what it was made from, and the rates for which it is the best.
    plan: PackingPlan | None = None
    basis: Deployment | None = None
    rates: dict[str, float] = {}
    #: Whether the plan could have used more devices.
    is_short: bool = False
    #: How many plans have come into force.
    plans: int = 0
    pending: PendingRollout | None = field(default=None, name="coming")
    #: Why the last rollout was abandoned.
    failure: str | None = None
    changed_at: float = 0.0
    slots: list[Slot] = []
    numbers: int = 0

    def next_number(self) -> int:
        self.numbers += 1
        return self.numbers

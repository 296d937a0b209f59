"""A plan that is deployed: a gateway's job, and one job for each device."""

import zlib

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from mlsched.serving.packing import Batch, Name, PackingPlan, Positive, Problem

#: The table in which the controller keeps each plan's `Rollout`, by the id of its gateway.
ROLLOUTS = "rollouts"


def digest(content: object) -> int:
    """Above 0."""
    return zlib.crc32(msgspec.json.encode(content)) + 1


class Deployment(Struct, frozen=True):
    """What a user has applied."""

    problem: Problem
    #: Differs with each `plan --apply`.
    revision: int

    def for_gateway(self) -> "Deployment":
        """Without what only the planner and the engines need, which may be large."""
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
    """One process. Several models in it are merged."""

    models: tuple[Hosted, ...]
    compute: Positive
    memory: Positive
    #: Tells apart engines that are otherwise alike.
    copy: int = 0


class Hosting(Struct, frozen=True):
    """What a device's job is to run."""

    #: The gateway's.
    url: str
    is_gpu: bool
    engines: tuple[EngineSpec, ...]
    #: Of the plan before. They stay until the new plan's are ready on every device.
    leaving: tuple[EngineSpec, ...] = ()

    @property
    def revision(self) -> int:
        return digest(self.engines)


class Slot(Struct, omit_defaults=True):
    """One device, under the plan in force and under the one that is coming."""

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
    """Where a deployment stands."""

    #: Of the deployment that was last taken up, whether or not it came into force.
    revision: int = 0
    #: The plan in force, what it was made from, and the rates for which it is the best.
    plan: PackingPlan | None = None
    basis: Deployment | None = None
    rates: dict[str, float] = {}
    #: Whether more devices would have been of use.
    is_short: bool = False
    #: How many plans have come into force.
    plans: int = 0
    pending: PendingRollout | None = field(default=None, name="coming")
    #: Why the last that was coming did not.
    failure: str | None = None
    changed_at: float = 0.0
    slots: list[Slot] = []
    numbers: int = 0

    def next_number(self) -> int:
        self.numbers += 1
        return self.numbers

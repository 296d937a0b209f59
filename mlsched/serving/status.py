"""What a gateway says about itself, for `tune` and `load`."""

from msgspec import Struct

from mlsched.serving.batcher import Setting
from mlsched.serving.latency import Profile
from mlsched.serving.signature import Signature


class EngineStatus(Struct, frozen=True):
    pid: int
    #: None for an accelerator.
    core: int | None


class Status(Struct, frozen=True):
    signature: Signature
    slo_seconds: float
    max_size: int
    is_built_in: bool
    setting: Setting
    engines: list[EngineStatus]
    accelerator: Profile | None
    #: Of the latest real queries.
    sizes: list[int]
    gateway_cpu_seconds: float
    engine_cpu_seconds: float

    @property
    def cores(self) -> int:
        return max(1, sum(engine.core is not None for engine in self.engines))

    @property
    def accelerators(self) -> int:
        return sum(engine.core is None for engine in self.engines)

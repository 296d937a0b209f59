"""A service: a job that answers queries until it is cancelled."""

from typing import Annotated

from msgspec import Meta, Struct, field

from mlsched.model.addresses import LOOPBACK
from mlsched.model.deployment import Deployment, Hosting

MAX_SIZE = 100_000
#: A gateway finds its first orders in this variable, and later ones in a control file.
ORDERS_VARIABLE, ORDERS_FILE = "MLSCHED_SERVICE", "service"
TOKEN_VARIABLE = "MLSCHED_TOKEN"
#: The gateway's certificate with its key, which is as private as the rest of its environment.
TLS_VARIABLE = "MLSCHED_TLS_PEM"
#: Set to `cpu`, a process on the cores stands in for each GPU. For machines without one.
STAND_IN_VARIABLE = "MLSCHED_ACCELERATOR"
#: Starts in a row that may go wrong, once it has answered.
RESTARTS = 100

_Size = Annotated[int, Meta(ge=1, le=MAX_SIZE + 1)]
_Seconds = Annotated[float, Meta(gt=0, le=1e9)]


class Tuning(Struct, frozen=True, omit_defaults=True):
    """What is None the gateway chooses, from the latencies that it measures as it starts."""

    #: The most items that a core takes at once.
    batch: _Size | None = None
    #: Queries of this size or more go to an accelerator.
    threshold: _Size | None = None


class Service(Struct, frozen=True, omit_defaults=True):
    #: The p95 latency to hold.
    slo_seconds: _Seconds
    #: The job's `cpus` are its fewest.
    max_cpus: Annotated[int, Meta(ge=1, le=100_000)]
    host: Annotated[str, Meta(pattern=r"^[\w.:-]{1,255}\Z")] = LOOPBACK
    #: 0 leaves the choice to the scheduler.
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    #: As PEM. With one, the gateway speaks only TLS.
    certificate: Annotated[str, Meta(max_length=16384)] | None = None
    max_size: _Size = 1024
    scale: Annotated[float, Meta(gt=0, le=1)] | None = None
    cool_down_seconds: _Seconds = 60.0
    tuning: Tuning = field(default_factory=Tuning)
    #: For the gateway of a plan, and for the job of one of its devices.
    deployment: Deployment | None = None
    hosting: Hosting | None = None


class Orders(Struct, frozen=True):
    """What a gateway is told."""

    name: str
    service: Service
    port: int
    #: One for each engine, in the order in which they were granted.
    cores: tuple[int, ...]
    #: What the scheduler has heard from a plan's jobs, which repeat it until it shows here.
    rates: dict[str, float] = {}
    revision: int = 0

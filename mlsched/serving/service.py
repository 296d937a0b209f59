"""A service's settings, and how they travel in a job's spec and on to its processes."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from mlsched.model.addresses import LOOPBACK
from mlsched.model.spec import JobSpec
from mlsched.runtime.reporting import read_control
from mlsched.serving.catalogue import MAX_SIZE
from mlsched.serving.deployment import Deployment, Hosting
from mlsched.serving.packing import Positive
from mlsched.serving.servers.settings import Demand, Replica, Server

T = TypeVar("T")

DRIVER = "service"
#: A gateway finds its first configuration in this variable, and later ones in a control file.
CONFIG_VARIABLE, CONFIG_FILE = "MLSCHED_SERVICE", "service"
TOKEN_VARIABLE = "MLSCHED_TOKEN"
#: The gateway's certificate with its key, which is as private as the rest of its environment.
TLS_VARIABLE = "MLSCHED_TLS_PEM"
#: Set to `cpu`, a process on the cores stands in for each GPU. For machines without one.
ACCELERATOR_VARIABLE = "MLSCHED_ACCELERATOR"
#: How many consecutive restarts may fail, once the service has answered.
RESTARTS = 100

_Size = Annotated[int, Meta(ge=1, le=MAX_SIZE + 1)]
_Seconds = Annotated[float, Meta(gt=0, le=1e9)]


class Tuning(Struct, frozen=True, omit_defaults=True):
    """The gateway chooses any field that is None, from the latencies it measures at start-up."""

    #: The most items that a core takes at once.
    batch: _Size | None = None
    #: Queries of this size or more go to an accelerator.
    threshold: _Size | None = None


class Service(Struct, frozen=True, omit_defaults=True):
    #: The p95 latency to hold.
    slo_seconds: _Seconds
    #: The minimum is the job's `cpus`.
    max_cpus: Annotated[int, Meta(ge=1, le=100_000)]
    host: Annotated[str, Meta(pattern=r"^[\w.:-]{1,255}\Z")] = LOOPBACK
    #: 0 leaves the choice to the scheduler.
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    #: As PEM. With one, the gateway speaks only TLS.
    certificate: Annotated[str, Meta(max_length=16384)] | None = None
    #: None leaves it to the gateway, which knows whether sizes are in items or in tokens.
    max_size: _Size | None = None
    scale: Annotated[float, Meta(gt=0, le=1)] | None = None
    #: The submitter's own Python, for a model from their files.
    python: str = ""
    #: For a Hugging Face model: what it is for, if it does not say; and what it may bring along.
    task: str = ""
    allows_code: bool = False
    allows_pickles: bool = False
    #: The fastest of these and eager torch runs it on cores. None leaves them to the gateway.
    backends: tuple[str, ...] | None = None
    #: Whether its owner wants no other backend than eager torch.
    is_eager: bool = False
    #: The size of query to time them on, and by how much int8 may change the outputs.
    usual_size: Annotated[int, Meta(ge=0, le=MAX_SIZE)] = 0
    tolerance: Annotated[float, Meta(ge=0, le=1)] = 0.0
    #: The latest version that its owner has asked for.
    update: "Release | None" = None
    cool_down_seconds: _Seconds = 60.0
    tuning: Tuning = field(default_factory=Tuning)
    #: Set for the gateway of a plan, and for the job of one of its devices, respectively.
    deployment: Deployment | None = None
    hosting: Hosting | None = None
    #: Set for the proxy of an HTTP server, and for one of its replicas, respectively.
    server: Server | None = None
    replica: Replica | None = None
    #: For a proxy: the job of the latest replica that could not start.
    failed: str = ""

    @property
    def has_url(self) -> bool:
        """Whether callers come to this job, unlike to a plan's device or a server's replica."""
        return not (self.hosting or self.replica)


class Release(Struct, frozen=True):
    """A version of a service's model."""

    number: int
    model: str
    #: How to load and batch it. The service's address and hardware stay as they are.
    service: Service
    #: Where to load it, if not in the job's own folder.
    cwd: str = ""
    #: Set if only its backend is new, so that it has to answer as the last version does.
    must_agree: bool = False


class ReleaseDetails(Struct, frozen=True):
    """What a gateway announces of its updates."""

    in_force: Release | None = None
    #: The number of the last one that was given up, and why.
    refused: int = 0
    refusal: str = ""

    @property
    def last_tried(self) -> int:
        return max(self.refused, self.in_force.number if self.in_force else 0)


class ServiceConfig(Struct, frozen=True):
    """The configuration that a gateway, or the job of a plan's device, reads while it runs."""

    name: str
    service: Service
    port: int
    #: One for each engine, in the order in which they were granted.
    cores: tuple[int, ...]
    #: The last announcement, which outlasts a restart: the rates that a plan's gateway asks to be
    #: planned for, and the revision of the deployment that they apply to.
    rates: dict[str, float] = {}
    revision: int = 0
    releases: ReleaseDetails = field(default_factory=ReleaseDetails)
    demand: Demand = field(default_factory=Demand)
    mem_mib: int = 0


def as_config(**fields: object) -> dict[str, str]:
    """Encode fields of `Service`, or of details, as the JSON texts that the scheduler stores."""
    return {name: msgspec.json.encode(value).decode() for name, value in fields.items()}


def _from_config(config: Mapping[str, str], kind: type[T]) -> T:
    return msgspec.convert({k: msgspec.json.decode(text) for k, text in config.items()}, kind)


def read_details(details: Mapping[str, str], kind: type[T]) -> T:
    """What a job has announced, or the defaults if that is malformed."""
    with suppress(ValueError, RecursionError):
        return _from_config(details, kind)
    return kind()


def with_service(spec: JobSpec, service: Service) -> JobSpec:
    config = as_config(**msgspec.to_builtins(service))
    return replace(spec, driver=DRIVER, config=config, persistent=True, max_cpus=service.max_cpus)


def service_of(spec: JobSpec) -> Service | None:
    """The job's service settings. None for any other job, or if the settings are malformed."""
    with suppress(ValueError, RecursionError):
        return _from_config(spec.config, Service) if spec.driver == DRIVER else None
    return None


class PlanDetails(Struct, frozen=True):
    """What a plan's jobs announce. A device negates the revision if it cannot run the engines."""

    revision: int = 0
    rates: dict[str, Positive] = {}

    def rates_for(self, deployment: Deployment) -> dict[str, float]:
        """The announced rates. One for another revision counts only if above the model's rate."""
        is_current = self.revision == deployment.revision
        return {
            model.name: rate
            for model in deployment.problem.models
            if (rate := self.rates.get(model.name)) and (is_current or rate > model.rate)
        }


_decode = lru_cache(maxsize=1)(msgspec.json.Decoder(ServiceConfig).decode)


def read_config() -> ServiceConfig:
    return _decode(read_control(CONFIG_FILE) or os.environ[CONFIG_VARIABLE])

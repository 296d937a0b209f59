"""What the proxy, the replicas and the controller of a server tell each other."""

from typing import Annotated

from msgspec import Meta, Struct

#: The table of the controller's records.
RECORDS = "servers"
PROXY_MODULE, REPLICA_MODULE = "mlsched.serving.servers.proxy", "mlsched.serving.servers.replica"
#: The proxy's only route of its own, on which replicas join.
JOIN_ROUTE = "/.mlsched/replica"
PROOF_HEADER = "Mlsched-Proof"
MOST_REPLICAS = 1000
_Count = Annotated[int, Meta(ge=0, le=MOST_REPLICAS)]


class Needs(Struct, frozen=True, omit_defaults=True):
    """The fields of each replica's spec that its proxy's does not have."""

    cpus: int | None = None
    gpus: int = 0
    gpu_mem_mib: int | None = None
    gpu_types: tuple[str, ...] = ()
    mem_mib: int | None = None
    require: dict[str, str] = {}


class Server(Struct, frozen=True, omit_defaults=True):
    needs: Needs
    least: _Count = 1
    most: _Count = 1
    #: How many requests at once are a replica's full load.
    concurrency: Annotated[int, Meta(ge=1)] = 2
    #: Without one, a replica is healthy if it accepts connections.
    health_path: str = ""


class Replica(Struct, frozen=True, omit_defaults=True):
    proxy: str
    url: str
    health_path: str = ""


class Demand(Struct, frozen=True):
    """What a proxy announces. At first it wants one replica, to show that the command works."""

    replicas: _Count = 1
    ready: int = 0
    has_answered: bool = False
    #: The jobs of replicas that get no more requests, and have finished theirs.
    retired: tuple[str, ...] = ()


class Health(Struct, frozen=True):
    """What a replica announces while it starts."""

    problem: str = ""


class Staffing(Struct):
    """The controller's record."""

    jobs: list[str] = []
    submitted: int = 0
    #: The latest replica that could not start, and when that was.
    failed: str = ""
    failed_at: float = 0.0

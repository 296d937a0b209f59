"""How the tasks of a gang find each other."""

import json
import socket
from collections.abc import Sequence
from contextlib import suppress

import psutil

from mlsched.model import ids, ports
from mlsched.model.addresses import LOOPBACK, is_loopback, with_port
from mlsched.model.assignment import Assignment
from mlsched.runtime.startup import GROUP_VARIABLE, RANGE_VARIABLE


def _route_to(host: str) -> str:
    """Return this machine's address on the route to `host`. No packet is sent."""
    with suppress(OSError, UnicodeError):
        family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return LOOPBACK


def own_address(redis_host: str | None) -> str:
    """Return the address at which peers reach this node, or "" if Redis runs on it."""
    address = _route_to(redis_host) if redis_host else LOOPBACK
    return "" if is_loopback(address) else address


def hosts_of(addresses: Sequence[str], redis_host: str | None) -> list[str]:
    """Replace each empty address, which means Redis's machine, with a reachable one."""
    head = redis_host
    if (not head or is_loopback(_route_to(head))) and "" in addresses:
        routes = (_route_to(address) for address in addresses if address)
        head = next((route for route in routes if not is_loopback(route)), head)
    return [address or head or LOOPBACK for address in addresses]


def port_is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


def _interface(address: str) -> str | None:
    links = psutil.net_if_addrs().items()
    return next((name for name, own in links if any(a.address == address for a in own)), None)


def _tf_config(assignment: Assignment, rank: int, redis_host: str | None) -> str:
    """Return TF_CONFIG. With parameter servers, the first task is TensorFlow's chief."""
    spec = assignment.spec
    hosts = hosts_of(assignment.peers, redis_host) or [LOOPBACK] * spec.task_count
    roles = ["worker"] * spec.workers + ["ps"] * spec.servers
    roles[0] = "chief" if spec.servers and spec.workers > 1 else "worker"
    cluster: dict[str, list[str]] = {}
    for role, host, port in zip(roles, hosts, ports.of(assignment.port, spec), strict=False):
        cluster.setdefault(role, []).append(with_port(host, port))
    task = {"type": roles[rank], "index": roles[:rank].count(roles[rank])}
    return json.dumps({"cluster": cluster, "task": task})


def gang_variables(
    assignment: Assignment, redis_host: str | None
) -> tuple[dict[str, str], dict[str, str]]:
    """Return two sets of variables: defaults that the job may override, and fixed ones."""
    spec, port = assignment.spec, str(assignment.port)
    if spec.worker_range is None:
        return ({"PET_MASTER_PORT": port} if assignment.port else {}), {}
    rank = ids.split_task_key(assignment.key)[2]
    hosts = hosts_of(assignment.addresses, redis_host)
    if len(hosts) < 2:
        hosts = [LOOPBACK]
    # Gloo would use the host's name, which often resolves to loopback.
    routes = (route for route in map(_route_to, hosts) if not is_loopback(route))
    interface = _interface(next(routes, LOOPBACK))
    defaults = {"PET_NPROC_PER_NODE": str(spec.gpus_of(rank) or 1)}
    if spec.task_count <= ports.MOST and not spec.launcher:
        defaults["TF_CONFIG"] = _tf_config(assignment, rank, redis_host)
    role = "worker" if rank < spec.workers else "server"
    if interface:
        defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface)
    if not (spec.script or spec.launcher or spec.graph or spec.servers):
        defaults[GROUP_VARIABLE] = str(spec.workers)
        if spec.is_resizable:
            defaults[RANGE_VARIABLE] = "{}:{}".format(*spec.worker_range)
    # A task sees only its own devices, so to every framework it is a node with one rank.
    return defaults, {
        **dict.fromkeys(("RANK", "NODE_RANK", "GROUP_RANK", "CROSS_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "GROUP_WORLD_SIZE", "CROSS_SIZE"), str(spec.task_count)),
        **dict.fromkeys(("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), "1"),
        "LOCAL_RANK": "0",
        "MASTER_ADDR": hosts[0],
        "MASTER_PORT": port,
        "PET_NNODES": str(spec.workers),
        "PET_NODE_RANK": str(rank),
        "PET_MASTER_ADDR": hosts[0],
        "PET_MASTER_PORT": port,
        "MLSCHED_ROLE": role,
        "MLSCHED_TASK": spec.graph[rank].name if spec.graph else role,
        "MLSCHED_WORKERS": str(spec.workers),
        "MLSCHED_SERVERS": str(spec.servers),
        **({"MLSCHED_BATCH": str(spec.batch)} if spec.batch else {}),
        **({"MLSCHED_MIN_BATCH": str(spec.batch_range[0])} if spec.batch_range else {}),
    }

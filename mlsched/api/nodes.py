"""A node as plain data: the JSON of the command line, and what the client returns."""

from typing import Any

from msgspec.structs import asdict

from mlsched.model.node import GpuReading, Node, NodeState
from mlsched.model.overview import Overview
from mlsched.scheduling.resources.gpu_types import GpuTypes, survey


def _condition(node: Node, now: float) -> tuple[str, str | None]:
    if node.state is NodeState.UP and (trouble := node.trouble(now)):
        return "faulty", trouble
    return (
        "drained" if node.drained and node.state is NodeState.UP else node.state.value,
        node.drained or node.reading.gpu_problem,
    )


def nodes_up(cluster: Overview) -> list[str]:
    return [name for name, node in cluster.nodes.items() if node.state is NodeState.UP]


def gpu_types(cluster: Overview) -> GpuTypes:
    return survey((node.spec for node in cluster.nodes.values()), cluster.settings.gpu_weights)


def node_views(cluster: Overview) -> list[dict[str, Any]]:
    kinds = gpu_types(cluster)
    return [node_view(node, cluster, kinds) for node in cluster.nodes.values()]


def node_view(node: Node, cluster: Overview, kinds: GpuTypes) -> dict[str, Any]:
    spec, reading, now = node.spec, node.reading, cluster.now
    (state, reason), devices, booked = _condition(node, now), [], asdict(node.booked)
    booked["bandwidth_gb_s"] = booked.pop("bandwidth") / 1000
    cards = {gpu.uuid: (gpu, name) for gpu, name in zip(spec.gpus, spec.gpu_types, strict=True)}
    for gpu, name in cards.values():
        measured = reading.gpus.get(gpu.uuid, GpuReading())
        closed = node.quarantine(gpu.uuid)
        devices.append(
            {
                "index": gpu.index,
                "uuid": gpu.uuid,
                "name": name,
                "capability": gpu.capability or None,
                "weight": kinds[name].weight,
                "mem_mib": sum(slot.mem_mib for slot in spec.gpus if slot.uuid == gpu.uuid),
                "used_mib": measured.used_mib,
                "percent": measured.percent,
                "foreign": [asdict(process) for process in measured.foreign],
                "error": measured.error
                or (closed and f"quarantined, as {closed}; `mlsched resume` opens it"),
            }
        )
    return {
        "name": spec.name,
        "state": state,
        "reason": reason,
        "host": spec.host,
        "cpus": len(spec.cpus),
        "gpus": len(spec.gpus),
        "mem_mib": spec.mem_mib,
        "booked": booked,
        "cpu_percent": reading.cpu_percent,
        "core_percent": {str(core): percent for core, percent in reading.cores.items()},
        "mem_used_mib": reading.mem_used_mib,
        "storage_free_mib": reading.storage_free_mib,
        "net_percent": reading.net_percent,
        "overloaded": list(reading.contended),
        "cores": sorted({slot.cpu for slot in spec.cpus}),
        "devices": devices,
        "suspends_gpus": spec.suspends_gpus,
        "caches": [
            {"id": c.id, "mib": c.mib, "ways": c.bookable, "bandwidth_gb_s": c.bandwidth / 1000}
            for c in spec.caches
        ],
        "bookings": [asdict(booking) for booking in node.bookings],
        "owner": spec.owner,
        "labels": spec.labels,
        "oversubscribed": spec.oversubscribed,
        "seen_at": node.seen_at,
    }

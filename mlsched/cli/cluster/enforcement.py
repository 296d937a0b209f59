"""What `doctor` says that the running nodes enforce."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mlsched.model.node import Finding, NodeSpec

_AS_ROOT = "to enforce it, run the node as root"
_WITH_CGROUPS = "for cgroups, run the node as root, or after `loginctl enable-linger`"


class _Check(NamedTuple):
    name: str
    #: Its entry in `NodeSpec.enforces`.
    needs: str
    enforced: str
    otherwise: str
    remedy: str


_CHECKS = (
    _Check("core limits", "cpuset", "enforced by cgroups", "only by affinity", _AS_ROOT),
    _Check(
        "memory limits",
        "memory",
        "enforced by cgroups",
        "by polling five times a second, so a short peak can pass",
        _WITH_CGROUPS,
    ),
    _Check("process limits", "pids", "enforced by cgroups", "none", _WITH_CGROUPS),
    _Check(
        "GPU limits",
        "devices",
        "enforced by a device filter",
        "a job that NVML shows on another's GPU is ended",
        _AS_ROOT,
    ),
    _Check("/dev/shm", "shm", "private to each attempt", "shared, and tidied after jobs", _AS_ROOT),
)


def _on(nodes: list[str]) -> str:
    return f"on {', '.join(nodes[:5])}" + f" and {len(nodes) - 5} more" * (len(nodes) > 5)


def findings(nodes: Iterable[NodeSpec]) -> Iterator[Finding]:
    nodes = sorted(nodes, key=lambda node: node.name)
    for check in _CHECKS:
        concerned = [node for node in nodes if node.gpus or check.needs != "devices"]
        if names := [node.name for node in concerned if check.needs in node.enforces]:
            yield Finding(check.name, "ok", f"{_on(names)}: {check.enforced}")
        if others := [node for node in concerned if check.needs not in node.enforces]:
            remedy = None if all(node.is_root for node in others) else check.remedy
            detail = f"{_on([node.name for node in others])}: {check.otherwise}"
            yield Finding(check.name, "note", detail, remedy)

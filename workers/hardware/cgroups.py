"""Finding a cgroup below which this node may make its own, to enforce memory limits."""

import os
from contextlib import suppress
from pathlib import Path

from ..supervisor.isolation import Cgroup

ROOT = Path("/sys/fs/cgroup")
#: Version 2 allows no processes in a cgroup whose children have limits, so ours move here.
_DAEMONS = "mlsched-daemons"


def find_parent(root: Path = ROOT, membership: Path = Path("/proc/self/cgroup")) -> Path | None:
    """Return a usable parent cgroup within the node's own, so that its limits bind jobs too."""
    with suppress(OSError, KeyError):
        lines = (line.split(":", 2) for line in membership.read_text().splitlines())
        own = {name: path.lstrip("/") for _, names, path in lines for name in names.split(",")}
        parent = root / "memory" / own["memory"] if "memory" in own else _prepare_v2(root / own[""])
        probe = parent / f"mlsched-probe-{os.getpid()}"
        Cgroup([], 1 << 30, str(probe)).close()
        return parent
    return None


def _prepare_v2(own: Path) -> Path:
    parent = own.parent if own.name == _DAEMONS else own
    if not _is_delegated(parent):
        raise PermissionError("systemd has not delegated this cgroup")
    (parent / _DAEMONS).mkdir(exist_ok=True)
    for pid in (parent / "cgroup.procs").read_text().split():
        with suppress(ProcessLookupError):
            (parent / _DAEMONS / "cgroup.procs").write_text(pid)
    (parent / "cgroup.subtree_control").write_text("+memory")
    return parent


def _is_delegated(path: Path) -> bool:
    for attribute in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            return os.getxattr(path, attribute) == b"1"
    return False


def memory_limit_bytes(root: Path = ROOT) -> int | None:
    """The limit of the container that this process is in, if any."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            return int((root / name).read_text())
    return None

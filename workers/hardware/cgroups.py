"""Finding the cgroups below which this node may make one for each task.

Under systemd, supervisors and jobs get a scope of their own, away from the node's unit. systemd
before 254 cannot restart a unit that has cgroups with limits below it.
"""

import os
import pwd
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from mlsched.local.systemd import has_systemd

from ..supervisor.cgroup import Cgroup

ROOT = Path("/sys/fs/cgroup")
#: Version 2 allows no processes in a cgroup whose children have limits, so ours move here.
_DAEMONS = "mlsched-daemons"
_CONTROLLERS = ("cpuset", "memory", "pids")
_SCOPE = {
    "Description": "mlsched jobs",
    "Delegate": "yes",
    "TasksMax": "infinity",
    # Jobs ignore this signal. On it, their supervisors stop them in order before a shutdown.
    "KillSignal": "SIGURG",
    "After": "network.target remote-fs.target docker.service",
}


def scope_command() -> list[str]:
    """Return the words that run a command in a new scope, or none if there is to be no scope."""
    if not (has_systemd() and (program := shutil.which("systemd-run"))):
        return []
    words = [program, "--quiet", "--scope", "--collect", "--slice=mlsched.slice"]
    words += [f"--unit=mlsched-jobs-{uuid.uuid4().hex[:8]}"]
    words += [f"--property={name}={value}" for name, value in _SCOPE.items()]
    if not (uid := os.geteuid()):
        return words
    # Unless the user lingers, their scopes are killed when they log out.
    with suppress(KeyError):
        if Path("/var/lib/systemd/linger", pwd.getpwuid(uid).pw_name).exists():
            return ["env", f"XDG_RUNTIME_DIR=/run/user/{uid}", *words, "--user"]
    return []


def find_parents(membership: Path, root: Path = ROOT) -> dict[str, Path]:
    """Return a parent for each controller that works, within the cgroups of one process."""
    with suppress(OSError, KeyError):
        lines = (line.split(":", 2) for line in membership.read_text().splitlines())
        own = {name: path.lstrip("/") for _, names, path in lines for name in names.split(",")}
        found = {
            name: root / name / own[name] for name in (*_CONTROLLERS, "devices") if name in own
        }
        found = found or _prepare_v2(root / own[""])
        return {name: parent for name, parent in found.items() if _works(name, parent)}
    return {}


def _works(controller: str, parent: Path) -> bool:
    with suppress(OSError):
        probe = {controller: str(parent / f"mlsched-probe-{uuid.uuid4().hex}")}
        denied = [os.stat(os.devnull).st_rdev] if controller == "devices" else []
        Cgroup(list(os.sched_getaffinity(0)), 1 << 30, probe, denied).close()
        return True
    return False


def _prepare_v2(own: Path) -> dict[str, Path]:
    parent = own.parent if own.name == _DAEMONS else own
    if has_systemd() and not _is_ours(parent, is_in_subgroup=own != parent):
        raise PermissionError("systemd has not delegated this cgroup")
    if (parent / "cgroup.type").exists():  # all but the machine's root have it
        (parent / _DAEMONS).mkdir(exist_ok=True)
        for pid in (parent / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                (parent / _DAEMONS / "cgroup.procs").write_text(pid)
    usable = ["freezer", "devices"]
    for name in _CONTROLLERS:
        with suppress(OSError):
            (parent / "cgroup.subtree_control").write_text(f"+{name}")
            usable.append(name)
    return dict.fromkeys(usable, parent)


def _is_ours(unit: Path, is_in_subgroup: bool) -> bool:
    """Whether systemd has delegated the unit, and will start no process at its top."""
    if unit.name.startswith("mlsched-jobs-"):
        return True
    for attribute in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            is_safe = is_in_subgroup or unit.suffix == ".scope"
            return is_safe and os.getxattr(unit, attribute) == b"1"
    return False


def memory_limit_bytes(root: Path = ROOT) -> int | None:
    """The limit of the container that this process is in, if any."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            return int((root / name).read_text())
    return None

"""Ending what is left of a task whose supervisor has died."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any

import psutil

from mlsched.runtime.reporting import CONTROL_VARIABLE

from .supervisor import cgroup, container, scratch
from .supervisor.folder import TaskFolder, read_json, remove_control
from .supervisor.process_tree import birth, send, status


def _find(folder: TaskFolder, control: str, cgroups: list[str]) -> set[psutil.Process]:
    """Find the task's processes by cgroup or environment, with their sessions and children."""
    members: list[str] = []
    for path in cgroups:
        with suppress(OSError):
            members += Path(path, "cgroup.procs").read_text().split()
    sessions: dict[psutil.Process, int] = {}
    marked = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.status() != psutil.STATUS_ZOMBIE:
                sessions[process] = os.getsid(process.pid)
                if (
                    str(process.pid) in members
                    or process.environ().get(CONTROL_VARIABLE) == control
                ):
                    marked.add(process)
    ours = {sessions[process] for process in marked}
    # The leader may have cleared its environment. Its start time guards against a reused pid.
    if started := read_json(folder.started):
        with suppress(psutil.Error):
            leader = psutil.Process(started["site"]["pid"])
            if started["birth"] == birth(leader.pid):
                ours.add(leader.pid)
    found = {process for process, session in sessions.items() if session in ours}
    for process in list(found):
        with suppress(psutil.Error):
            found.update(child for child in process.children(recursive=True) if child in sessions)
    return found


def _tidy(claim: dict[str, Any]) -> None:
    if (order := claim.get("container")) and not order["is_apptainer"]:
        container.remove(order, order["engines"])
    for path in claim.get("scratch", ()):
        scratch.remove_unless_used(path)


def end_orphans(folder: TaskFolder) -> bool:
    """Kill the task's remaining processes. Returns True once there are none."""
    if not (control := (claim := read_json(folder.claimed) or {}).get("control")):
        return True  # its command never started
    # In format 1, a task's one cgroup is in its record of the start.
    older = (read_json(folder.started) or {}).get("cgroup")
    cgroup.kill(cgroups := claim.get("cgroups", [older] if older else []))
    remaining = _find(folder, control, cgroups)
    for process in remaining:
        with suppress(psutil.Error):
            process.kill()
    if not remaining:
        cgroup.remove(cgroups)
        remove_control(control)
        # An engine or a large folder can take minutes, in which the node must not fall silent.
        (tidying := Thread(target=_tidy, args=(claim,), daemon=True)).start()
        tidying.join(1)
        with suppress(OSError):
            os.unlink(folder.snapshot)
    return not remaining


def wake_supervisor(folder: TaskFolder) -> None:
    """Resume a supervisor that got SIGSTOP, perhaps from its job, so that limits still hold."""
    started = read_json(folder.started)
    if started and b"State:\tT" in status(started["supervisor"]):
        send([started["supervisor"]], signal.SIGCONT)

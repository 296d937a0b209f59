"""Choosing what a task runs in: a container, a cgroup, or neither."""

from .apptainer import Apptainer
from .cgroup import Cgroup
from .container import Container
from .isolation import Isolation
from .launch import Launch, NodeFault


def enclose(launch: Launch, folder: str) -> tuple[Isolation, Container | Apptainer | None]:
    """Return the task's isolation, and what gets its image and wraps its command."""
    order, limit_bytes = launch.container, (launch.mem_mib or 0) << 20
    if order and not order["is_apptainer"]:
        return (container := Container(launch, order, folder)), container
    wrapper = Apptainer(launch, order) if order else None
    try:
        if launch.cgroups:
            return Cgroup(launch.cpus, limit_bytes, launch.cgroups, launch.denied_devices), wrapper
    except OSError as error:
        # Its GPUs are numbered for the filter, so without that it would use the wrong ones.
        if launch.denied_devices:
            raise NodeFault(f"cannot make a job's cgroup: {error}") from None
    return Isolation(launch.cpus, limit_bytes), wrapper

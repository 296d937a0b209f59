"""The process tree below a supervisor. As a subreaper it inherits orphans, so none escapes."""

import ctypes
import os
import signal
import time
from contextlib import suppress

from .folder import read_bytes

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_prctl = ctypes.CDLL(None, use_errno=True).prctl
BOOT_ID = read_bytes("/proc/sys/kernel/random/boot_id").decode().strip()
_KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
#: By an engine's client, the first process of its container, and that one's birth.
_grafts: dict[int, tuple[int, str | None]] = {}


def graft(client: int, first: int) -> None:
    """Count a container's processes as descendants of the client that is attached to it."""
    _grafts[client] = first, birth(first)


def grafted(client: int) -> list[int]:
    first, born = _grafts.get(client, (0, None))
    return [first] if born and birth(first) == born else []


def is_graft(pid: int) -> bool:
    """Whether the process is such a client, or its container's first."""
    return any(pid in (client, first) for client, (first, _) in _grafts.items())


def forget_grafts() -> None:
    _grafts.clear()


def adopt_orphans() -> None:
    if _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that forked it ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _read(path: str) -> bytes:
    try:
        return read_bytes(path)
    except OSError:
        return b""


def _listed_children(pid: int) -> list[int]:
    lists = (_read(f"/proc/{pid}/task/{thread}/children") for thread in threads(pid))
    return [int(child) for listed in lists for child in listed.split()]


def _all_children() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if stat := _read(f"/proc/{name}/stat"):
            children.setdefault(int(stat.rpartition(b")")[2].split()[1]), []).append(int(name))
    return children


def children(parent: int) -> list[int]:
    own = _listed_children(parent) if _KERNEL_LISTS_CHILDREN else _all_children().get(parent, [])
    return own + grafted(parent)


def descendants(ancestor: int) -> list[int]:
    table = None if _KERNEL_LISTS_CHILDREN else _all_children()
    found = [ancestor]
    for pid in found:
        found += _listed_children(pid) if table is None else table.get(pid, [])
        found += grafted(pid)
    return list(dict.fromkeys(found[1:]))  # Podman's containers are reached in two ways


def status(pid: int) -> bytes:
    return _read(f"/proc/{pid}/status")


def inner_pid(pid: int) -> int:
    """The pid by which a process knows itself, which differs in a container."""
    pids = status(pid).partition(b"NSpid:")[2].partition(b"\n")[0].split()
    return int(pids[-1]) if pids else pid


def cpu_seconds(pids: list[int]) -> float:
    """Sum their CPU time, with that of the children that they have reaped."""
    fields = (_read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:15] for pid in pids)
    return sum(int(ticks) for own in fields for ticks in own) / os.sysconf("SC_CLK_TCK")


def threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def states(pid: int) -> set[bytes]:
    """The letters of its threads' states. In D, a thread waits in the kernel, perhaps to write."""
    return {status(thread).partition(b"State:\t")[2][:1] for thread in threads(pid)}


def thread_names(pids: list[int]) -> list[bytes]:
    return [_read(f"/proc/{pid}/task/{thread}/comm") for pid in pids for thread in threads(pid)]


def open_files(pids: list[int]) -> list[str]:
    paths = []
    for pid in pids:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with suppress(OSError):
                    paths.append(os.readlink(descriptor))
    return paths


def send(pids: list[int], signal_number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal_number)


def resident_bytes(pids: list[int]) -> int:
    """Sum the resident memory. It is quick, but counts shared pages once for each process."""
    sizes = (_read(f"/proc/{pid}/statm").split() for pid in pids)
    return sum(int(size[1]) for size in sizes if size) * _PAGE_BYTES


def private_bytes(pids: list[int]) -> int:
    """Sum the memory with shared pages counted once, and without mapped files. It is slow."""
    total = 0
    for pid in pids:
        lines = (line.split() for line in _read(f"/proc/{pid}/smaps_rollup").splitlines()[1:])
        kib = {line[0]: int(line[1]) for line in lines}
        own = kib[b"Pss_Anon:"] + kib[b"Pss_Shmem:"] if b"Pss_Anon:" in kib else kib.get(b"Pss:")
        total += resident_bytes([pid]) if own is None else own * 1024
    return total


class Footprint:
    """Caches `private_bytes`, so that it takes 1% of the time unless the processes grow."""

    def __init__(self) -> None:
        self._private_bytes = self._resident_bytes = 0
        self._stale_at = 0.0

    def read(self, pids: list[int], resident: int) -> int:
        if (began := time.monotonic()) >= self._stale_at or resident > 1.01 * self._resident_bytes:
            self._private_bytes, self._resident_bytes = private_bytes(pids), resident
            self._stale_at = began + 100 * (time.monotonic() - began)
        return self._private_bytes


def birth(pid: int) -> str | None:
    """Return the boot id and start time, which tell a process from others with its pid."""
    if not (stat := _read(f"/proc/{pid}/stat")):
        return None
    ticks = stat.rpartition(b")")[2].split()[19]
    return f"{BOOT_ID}/{ticks.decode()}"

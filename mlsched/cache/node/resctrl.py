"""Linux's resctrl file system, as far as it partitions and monitors the last-level cache."""

import fcntl
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlsched.local.cpus import parse_cpu_list

ROOT = Path("/sys/fs/resctrl")
DEFAULT_GROUP = "."
#: With the `cdp` mount option, L3CODE and L3DATA replace L3.
_CACHES = ("L3", "L3CODE", "L3DATA")
_NOT_GROUPS = ("info", "mon_groups", "mon_data")

#: Bit masks of ways, by resource and then by cache id.
Schemata = dict[str, dict[int, int]]


class ResctrlFiles:
    """All access to the kernel's files, kept apart so that tests can replace it."""

    def __init__(self, root: Path = ROOT) -> None:
        self._root = root

    def is_writable(self) -> bool:
        return os.access(self._root / "schemata", os.W_OK)

    def folders(self, path: str) -> list[str]:
        return sorted(each.name for each in (self._root / path).iterdir() if each.is_dir())

    def read(self, path: str) -> str:
        return (self._root / path).read_text()

    def write(self, path: str, text: str) -> None:
        with open(self._root / path, "wb", buffering=0) as file:
            file.write(text.encode())

    def make(self, group: str) -> None:
        (self._root / group).mkdir()

    def remove(self, group: str) -> None:
        (self._root / group).rmdir()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold resctrl's lock. Raises if another program has it, since a node must not block."""
        descriptor = os.open(self._root, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        finally:
            os.close(descriptor)


class Resctrl:
    """Groups and masks. The constructor raises OSError if the cache cannot be partitioned."""

    def __init__(self, files: ResctrlFiles) -> None:
        self.files = files
        try:
            kinds = files.folders("info")
        except OSError:
            raise OSError("resctrl is not mounted") from None
        self._resources = [name for name in _CACHES if name in kinds]
        if not self._resources:
            raise OSError("this processor cannot partition its last-level cache")
        if not files.is_writable():
            raise OSError("only root may write to resctrl")
        info = f"info/{self._resources[0]}"
        self.ways = int(files.read(f"{info}/cbm_mask"), 16).bit_count()
        self.min_ways = max(1, int(files.read(f"{info}/min_cbm_bits")))
        #: The ways that devices write into.
        self.shareable = int(files.read(f"{info}/shareable_bits"), 16)
        limits = (f"info/{kind}/num_closids" for kind in kinds if not kind.endswith("_MON"))
        #: How many groups there may be beside the default one.
        self.limit = min(int(files.read(path)) for path in limits) - 1

    def groups(self) -> list[str]:
        return [name for name in self.files.folders(".") if name not in _NOT_GROUPS]

    def schemata(self, group: str) -> Schemata:
        lines = (line.partition(":") for line in self.files.read(f"{group}/schemata").splitlines())
        return {
            name.strip(): {int(i): int(m, 16) for i, m in re.findall(r"(\d+)=\s*(\w+)", masks)}
            for name, _, masks in lines
            if name.strip() in self._resources
        }

    def uniform(self, masks: Mapping[int, int]) -> Schemata:
        return {name: dict(masks) for name in self._resources}

    def set_schemata(self, group: str, schemata: Schemata) -> None:
        lines = (
            f"{name}:{';'.join(f'{cache}={mask:x}' for cache, mask in masks.items())}\n"
            for name, masks in schemata.items()
        )
        self.files.write(f"{group}/schemata", "".join(lines))

    def cpus(self, group: str) -> set[int]:
        return set(parse_cpu_list(self.files.read(f"{group}/cpus_list")))

    def set_cpus(self, group: str, cpus: set[int]) -> None:
        self.files.write(f"{group}/cpus_list", ",".join(map(str, sorted(cpus))) + "\n")

    def bytes_moved(self, group: str) -> int | None:
        """The group's memory traffic. None without monitoring, or if a counter is unavailable."""
        with suppress(OSError, ValueError):
            caches = [c for c in self.files.folders(f"{group}/mon_data") if c.startswith("mon_L3")]
            return sum(
                int(self.files.read(f"{group}/mon_data/{c}/mbm_total_bytes")) for c in caches
            )
        return None

    def explain(self, error: OSError) -> str:
        with suppress(OSError):
            if (status := self.files.read("info/last_cmd_status").strip()) != "ok":
                return status
        return error.strerror or str(error)

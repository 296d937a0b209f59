"""The kernel's side of resctrl. It refuses what Documentation/arch/x86/resctrl.rst says it does."""

import errno
import re
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Layout:
    ways: int
    caches: dict[int, range]
    closids: dict[str, int]
    min_bits: int = 1
    shareable: int = 0
    sparse: bool = False
    monitor_ids: int = 100


LAYOUTS = {
    "haswell": Layout(20, {0: range(8)}, {"L3": 4}, min_bits=2, shareable=0xC0000),
    "skylake": Layout(11, {0: range(4), 1: range(4, 8)}, {"L3": 16, "MB": 8}, shareable=0x600),
    "broadwell-cdp": Layout(20, {0: range(8)}, {"L3CODE": 8, "L3DATA": 8}),
    "epyc": Layout(16, {0: range(4), 8: range(4, 8)}, {"L3": 16, "MB": 16}, 0, sparse=True),
}


@dataclass
class Group:
    masks: dict[str, dict[int, int]]
    cpus: set[int] = field(default_factory=set)
    exclusive: bool = False
    moved: int = 0


class FakeFiles:
    def __init__(self, layout):
        self.layout, self.full = layout, (1 << layout.ways) - 1
        self.resources = [name for name in layout.closids if name.startswith("L3")]
        masks = {name: dict.fromkeys(layout.caches, self.full) for name in self.resources}
        self.groups = {".": Group(masks, {c for cpus in layout.caches.values() for c in cpus})}
        self.status, self.has_lock, self.locked_by_other = "ok", False, False
        #: The changes after which the caller dies.
        self.changes_left = float("inf")

    def is_writable(self):
        return True

    @contextmanager
    def locked(self):
        if self.locked_by_other:
            raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
        self.has_lock = True
        try:
            yield
        finally:
            self.has_lock = False

    def _refuse(self, status, number=errno.EINVAL):
        self.status = status
        raise OSError(number, "refused")

    def _change(self):
        assert self.has_lock
        self.status, self.changes_left = "ok", self.changes_left - 1
        if self.changes_left < 0:
            raise KeyboardInterrupt

    def _group(self, name):
        if name not in self.groups:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return self.groups[name]

    def folders(self, path):
        if path == "info":
            return [*self.layout.closids, "L3_MON"]
        if path.endswith("/mon_data"):
            return [f"mon_L3_{cache:02}" for cache in self.layout.caches]
        return sorted({"info", "mon_data", "mon_groups", *self.groups} - {"."})

    def read(self, path):
        layout, (first, *_, name) = self.layout, path.split("/")
        if name == "last_cmd_status":
            return f"{self.status}\n"
        if first == "info":
            facts = {
                "cbm_mask": f"{self.full:x}",
                "min_cbm_bits": layout.min_bits,
                "shareable_bits": f"{layout.shareable:x}",
                "num_closids": layout.closids[path.split("/")[1]],
            }
            return f"{facts[name]}\n"
        group = self._group(first)
        if name == "cpus_list":
            return ",".join(map(str, sorted(group.cpus))) + "\n"
        if name == "mbm_total_bytes":
            group.moved += 10**8
            return f"{group.moved}\n"
        lines = [
            f"{resource:>7}:" + ";".join(f"{cache}={mask:05x}" for cache, mask in masks.items())
            for resource, masks in group.masks.items()
        ]
        throttle = "     MB:" + ";".join(f"{cache}= 100" for cache in layout.caches)
        return "\n".join([throttle] * ("MB" in layout.closids) + lines) + "\n"

    def make(self, name):
        self._change()
        if name in self.groups:
            raise FileExistsError(errno.EEXIST, "File exists")
        if len(self.groups) >= min(self.layout.closids.values()):
            self._refuse("Out of CLOSIDs", errno.ENOSPC)
        if len(self.groups) >= self.layout.monitor_ids:
            self._refuse("Out of RMIDs", errno.EBUSY)
        self.groups[name] = Group({r: dict(m) for r, m in self.groups["."].masks.items()})

    def remove(self, name):
        self._change()
        self.groups["."].cpus |= self._group(name).cpus
        del self.groups[name]

    def write(self, path, text):
        self._change()
        name, file = path.split("/")
        (self._set_cpus if file == "cpus_list" else self._set_masks)(self._group(name), text)

    def _set_cpus(self, group, text):
        cpus = set(map(int, re.findall(r"\d+", text)))
        if group is self.groups["."] and not cpus >= group.cpus:
            self._refuse("Can't drop CPUs from default group")
        self.groups["."].cpus |= group.cpus - cpus
        for other in self.groups.values():
            other.cpus -= cpus
        group.cpus = cpus

    def _set_masks(self, group, text):
        if not text.endswith("\n"):
            self._refuse("ok")
        staged = {}
        for line in text.splitlines():
            resource, _, entries = line.partition(":")
            if resource not in self.resources or not entries:
                self._refuse(f"Unknown or unsupported resource name '{resource}'")
            for cache, mask in (entry.split("=") for entry in entries.split(";")):
                if int(cache) not in self.layout.caches or (resource, int(cache)) in staged:
                    self._refuse(f"Duplicate or unknown domain {cache}")
                self._check(group, resource, int(cache), int(mask, 16))
                staged[resource, int(cache)] = int(mask, 16)
        for (resource, cache), mask in staged.items():
            group.masks[resource][cache] = mask

    def _check(self, group, resource, cache, mask):
        runs = f"{mask:b}".replace("0", " ").split()
        if not 0 <= mask <= self.full or (not mask and self.layout.min_bits):
            self._refuse("Mask out of range")
        if len(runs) > 1 and not self.layout.sparse:
            self._refuse(f"Mask {mask:x} has non-consecutive 1-bits")
        if runs and len(runs[-1]) < self.layout.min_bits:
            self._refuse(f"Need at least {self.layout.min_bits} bits in the mask")
        others = (g for g in self.groups.values() if g is not group and g.exclusive)
        if any(other.masks[resource][cache] & mask for other in others):
            self._refuse("Overlaps with exclusive group")

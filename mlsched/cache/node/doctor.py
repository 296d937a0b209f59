"""What `mlsched doctor` says about caches."""

from collections.abc import Iterator

from mlsched.cache.node import counters
from mlsched.cache.node.resctrl import Resctrl, ResctrlFiles
from mlsched.local.cpus import read_caches, read_cpus
from mlsched.model import wording
from mlsched.model.node import Finding


def findings() -> Iterator[Finding]:
    if not (caches := list(read_caches(read_cpus()).values())):
        yield Finding("cache", "note", "the kernel describes none, so none is booked")
        return
    first = caches[0]
    layout = f"{len(caches)} of {wording.size(first.mib)} in {first.ways} ways"
    try:
        limit = Resctrl(ResctrlFiles()).limit
    except OSError as error:
        remedy = "where the processor allows, mount /sys/fs/resctrl and run the node as root"
        yield Finding("cache", "note", f"{layout}: booked, not enforced ({error})", remedy)
    else:
        yield Finding("cache", "ok", f"{layout}, enforced by resctrl for up to {limit} jobs")
    if counters.exist():
        yield Finding("profiling", "ok", "by instructions a cycle")
    else:
        yield Finding("profiling", "note", "by reported steps, as there are no usable counters")

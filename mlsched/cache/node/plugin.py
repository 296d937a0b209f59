"""The node plugin that keeps cache partitions and profilers in line with the assignments."""

import json
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

import structlog
from msgspec.structs import replace

from mlsched.cache.node import counters, load
from mlsched.cache.node.partitions import Partition, Partitions
from mlsched.cache.node.profiler import ProfiledJob, Profiler
from mlsched.cache.node.resctrl import Resctrl, ResctrlFiles
from mlsched.local.cpus import Cache, read_caches, read_cpus
from mlsched.local.home import write_private
from mlsched.model import wording
from mlsched.model.assignment import Assignment
from mlsched.model.cache import CacheDomain, CacheProfile
from mlsched.model.events import NodeEvent, Profiled
from mlsched.model.ids import attempt_of
from mlsched.model.node import Finding, NodeSpec, Reading
from mlsched.model.settings import Settings
from mlsched.seams import NodePlugin, RunningTask

log = structlog.get_logger()


def _findings() -> Iterator[Finding]:
    """What `mlsched doctor` says about caches."""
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


class CachePlugin(NodePlugin):
    def __init__(
        self,
        node: NodeSpec,
        caches: Mapping[int, Cache],
        partitions: Partitions | None,
        settings: Settings,
        calibration_file: Path,
    ) -> None:
        self._node, self._partitions, self._settings = node, partitions, settings
        self._caches = {i: cache for i, cache in caches.items() if node.cores_of(i)}
        self._file, self._idle = calibration_file, None
        with suppress(OSError, ValueError):
            if (saved := json.loads(calibration_file.read_bytes()))["cores"] == str(self._cores()):
                self._idle = load.Calibration(*saved["rates"])
        self._lock = threading.Lock()
        self._wanted: Mapping[str, Assignment] = {}
        #: None at first, so that the first call also clears partitions left by a crash.
        self._applied: tuple[dict[str, Partition], bool] | None = None
        #: The ways that each attempt being profiled is limited to, by cache id.
        self._sampled: dict[str, dict[int, int]] = {}
        self._profilers: dict[str, Profiler] = {}
        self._profiles: dict[str, CacheProfile] = {}
        self.problem: str | None = None
        self._measure()

    @classmethod
    def create(
        cls, node: NodeSpec, settings: Settings, folder: Path, home_id: str, owns_machine: bool
    ) -> Self:
        partitions = None
        with suppress(OSError):
            partitions = Partitions(Resctrl(ResctrlFiles()), home_id[:8], folder / "resctrl.json")
        if partitions and not (owns_machine and settings.resctrl):
            partitions.apply({})
            partitions = None
        return cls(node, read_caches(node.cpus), partitions, settings, folder / "memory.json")

    findings = staticmethod(_findings)

    def annotate(self, reading: Reading) -> Reading:
        return replace(reading, partition_problem=self.problem)

    def _cores(self) -> dict[int, list[int]]:
        slots = self._node.cpus
        return {i: sorted({slot.cpu for slot in slots if slot.cache == i}) for i in self._caches}

    def describe(self, node: NodeSpec) -> NodeSpec:
        return replace(node, caches=self._domains, partitions=self._most_partitions)

    def _measure(self) -> None:
        """Work out the cache domains. Without resctrl, the node gets a share by its core count."""
        areas = self._partitions.areas() if self._partitions else {}
        domains = []
        for index, cores in self._cores().items():
            cache = self._caches[index]
            domain = CacheDomain(index, max(1, cache.ways * len(cores) // cache.cpus), 0)
            ways = cache.ways
            if self._partitions and (area := areas.get(index)) and area.ways:
                ways, least = self._partitions.resctrl.ways, self._partitions.resctrl.min_ways
                domain = replace(domain, ways=area.ways, min_ways=least, kept=area.kept)
            measured = self._idle.bandwidths[str(index)] if self._idle else 0
            given = round((self._settings.bandwidth_mib or 0) * 2**20 / 1e6)
            mib = cache.mib * domain.ways / ways
            domains.append(replace(domain, mib=mib, bandwidth=given or measured))
        self._most_partitions = max(0, self._partitions.capacity()) if self._partitions else 0
        self._domains = tuple(domains)

    def _calibrate(self) -> None:
        try:
            self._idle = load.calibrate(self._cores(), max(c.mib for c in self._caches.values()))
            self._measure()
            write_private(
                self._file, json.dumps({"cores": str(self._cores()), "rates": self._idle})
            )
        except OSError as error:
            log.warning("cannot measure the memory bandwidth", error=str(error))

    def apply(self, assignments: Mapping[str, Assignment], is_idle: bool) -> None:
        is_needed = not self._idle and any(each.caches for each in assignments.values())
        if is_needed and is_idle and self._caches:
            self._calibrate()
        with self._lock:
            self._wanted = assignments
            for key in [key for key in self._profilers if not self._is_profiled(key)]:
                self._profilers.pop(key).cancelled.set()
                self._sampled.pop(attempt_of(key), None)
                self._profiles.pop(key, None)
            self._apply()

    def _is_profiled(self, key: str) -> bool:
        return key in self._wanted and self._wanted[key].profile and not self._wanted[key].stop

    def _cpus(self, attempt: str) -> frozenset[int]:
        tasks = (each for key, each in self._wanted.items() if attempt_of(key) == attempt)
        return frozenset(cpu for each in tasks for cpu in each.cpus)

    def _apply(self) -> None:
        if self._partitions is None:
            return
        partitions = {}
        for key, assignment in sorted(self._wanted.items()):
            sampled = self._sampled.get(attempt := attempt_of(key))
            booked = {s.domain: s.ways for s in assignment.caches if s.ways and not s.alone}
            if ways := sampled or booked:
                partitions[attempt] = Partition(self._cpus(attempt), ways, exact=bool(sampled))
        wanted = partitions, any(attempt_of(key) not in partitions for key in self._wanted)
        if (
            self.problem
            or self._applied is None
            or (wanted != self._applied and (partitions or self._applied[0]))
        ):
            problem, self._applied = self._partitions.apply(*wanted), wanted
            if problem and problem != self.problem:
                log.warning("cache ways are booked, not enforced", cause=problem)
            self.problem = problem

    def events(self, running: Mapping[str, RunningTask]) -> list[NodeEvent]:
        """Start due profilers, and return finished profiles again until the scheduler has them."""
        with self._lock:
            for key in running:
                if self._is_profiled(key) and key not in self._profilers:
                    self._begin(key, running)
            return [Profiled(key, profile) for key, profile in self._profiles.items()]

    def _begin(self, key: str, running: Mapping[str, RunningTask]) -> None:
        attempt, cpus, cores = attempt_of(key), self._cpus(attempt_of(key)), self._cores()
        counts = Counter(index for index in cores for cpu in cores[index] if cpu in cpus)
        if not counts:
            self._profiles[key] = CacheProfile()
            return
        index, count = counts.most_common(1)[0]
        domains = {d.id: d for d in self._domains if d.id in counts}
        busy = {cpu for each in self._wanted.values() for cpu in each.cpus}
        tasks = [task for other, task in running.items() if attempt_of(other) == attempt]
        partitions = self._partitions

        def limit(ways: int) -> bool:
            with self._lock:
                if self._is_profiled(key):
                    self._sampled[attempt] = {i: min(ways, d.ways) for i, d in domains.items()}
                    self._apply()
                return self.problem is None

        job = ProfiledJob(
            domains[index],
            self._caches[index].mib,
            count,
            len(cpus),
            next((cpu for cpu in reversed(cores[index]) if cpu not in busy), None),
            running[key].latest_reports,
            lambda: [pid for task in tasks for pid in task.pids()],
            limit if partitions else None,
            partial(partitions.bytes_moved, attempt) if partitions else lambda: None,
        )
        window = self._settings.profile_window_seconds
        self._profilers[key] = profiler = Profiler(job, window, self._idle)
        threading.Thread(target=self._run, args=(key, profiler), daemon=True).start()

    def _run(self, key: str, profiler: Profiler) -> None:
        profile = CacheProfile()
        try:
            profile = profiler.profile()
        finally:
            with self._lock:
                if not profiler.cancelled.is_set():
                    self._profiles[key] = profile
                    self._sampled.pop(attempt_of(key), None)
                    self._apply()

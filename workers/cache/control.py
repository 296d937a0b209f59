"""Keeping a node's partitions and profilers equal to what its assignments say."""

import threading
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import structlog
from msgspec.structs import replace

from mlsched.model import events
from mlsched.model.cache import CacheDomain, Sweep
from mlsched.model.job import Assignment
from mlsched.model.node import NodeSpec
from mlsched.model.settings import Settings

from ..hardware.cpus import Cache
from ..relay import Relay
from ..supervisor import family
from ..supervisor.folder import read_json, write_json
from . import load
from .partitions import Partition, Partitions
from .profiler import Profiler, Subject

log = structlog.get_logger()


def _attempt(key: str) -> str:
    return key.rpartition(".")[0]


class CacheControl:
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
        saved = read_json(str(calibration_file))
        if saved and saved["cores"] == str(self._cores()):
            self._idle = load.Calibration(*saved["rates"])
        self._lock = threading.Lock()
        self._wanted: Mapping[str, Assignment] = {}
        #: None until the first time, which also clears away what a crash has left.
        self._applied: tuple[dict[str, Partition], bool] | None = None
        #: By attempt: the ways at which it is being sampled.
        self._sampled: dict[str, dict[int, int]] = {}
        self._profilers: dict[str, Profiler] = {}
        self._sweeps: dict[str, Sweep] = {}
        self.problem: str | None = None

    def _cores(self) -> dict[int, list[int]]:
        slots = self._node.cpus
        return {i: sorted({slot.cpu for slot in slots if slot.cache == i}) for i in self._caches}

    def described(self) -> NodeSpec:
        """The node with its caches. Without resctrl it has its cores' part of each."""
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
        room = max(0, self._partitions.room()) if self._partitions else 0
        return replace(self._node, caches=tuple(domains), partitions=room)

    def calibrate(self) -> bool:
        """For an idle node that is about to need it. Returns whether its description is new."""
        if self._idle or not self._caches:
            return False
        try:
            self._idle = load.calibrate(self._cores(), max(c.mib for c in self._caches.values()))
            write_json(str(self._file), {"cores": str(self._cores()), "rates": self._idle})
        except OSError as error:
            log.warning("cannot measure the memory bandwidth", error=str(error))
        return self._idle is not None

    def enforce(self, wanted: Mapping[str, Assignment]) -> None:
        with self._lock:
            self._wanted = wanted
            for key in [key for key in self._profilers if not self._is_profiled(key)]:
                self._profilers.pop(key).cancelled.set()
                self._sampled.pop(_attempt(key), None)
                self._sweeps.pop(key, None)
            self._apply()

    def _is_profiled(self, key: str) -> bool:
        return key in self._wanted and self._wanted[key].profile and not self._wanted[key].stop

    def _cpus(self, attempt: str) -> frozenset[int]:
        tasks = (each for key, each in self._wanted.items() if _attempt(key) == attempt)
        return frozenset(cpu for each in tasks for cpu in each.cpus)

    def _apply(self) -> None:
        if self._partitions is None:
            return
        partitions = {}
        for key, assignment in sorted(self._wanted.items()):
            sampled = self._sampled.get(attempt := _attempt(key))
            booked = {s.domain: s.ways for s in assignment.caches if s.ways and not s.alone}
            if ways := sampled or booked:
                partitions[attempt] = Partition(self._cpus(attempt), ways, exact=bool(sampled))
        wanted = partitions, any(_attempt(key) not in partitions for key in self._wanted)
        if (
            self.problem
            or self._applied is None
            or (wanted != self._applied and (partitions or self._applied[0]))
        ):
            problem, self._applied = self._partitions.apply(*wanted), wanted
            if problem and problem != self.problem:
                log.warning("cache ways are booked, not enforced", cause=problem)
            self.problem = problem

    def profile(self, relays: Mapping[str, Relay]) -> list[events.NodeEvent]:
        """Begin with the tasks that have started. A sweep is told until the scheduler has it."""
        with self._lock:
            for key, relay in relays.items():
                if self._is_profiled(key) and relay.started and key not in self._profilers:
                    self._begin(key, relays)
            return [events.Profiled(key, sweep) for key, sweep in self._sweeps.items()]

    def _begin(self, key: str, relays: Mapping[str, Relay]) -> None:
        attempt, cpus, cores = _attempt(key), self._cpus(_attempt(key)), self._cores()
        counts = Counter(index for index in cores for cpu in cores[index] if cpu in cpus)
        if not counts:
            self._sweeps[key] = Sweep()
            return
        index, count = counts.most_common(1)[0]
        domains = {d.id: d for d in self.described().caches if d.id in counts}
        busy = {cpu for each in self._wanted.values() for cpu in each.cpus}
        tasks = [relay for other, relay in relays.items() if _attempt(other) == attempt]
        partitions = self._partitions

        def pids() -> list[int]:
            tops = filter(None, (task.watched().supervisor for task in tasks))
            return [pid for top in tops for pid in family.descendants(top)]

        def limit(ways: int) -> bool:
            with self._lock:
                if self._is_profiled(key):
                    self._sampled[attempt] = {i: min(ways, d.ways) for i, d in domains.items()}
                    self._apply()
                return self.problem is None

        subject = Subject(
            domains[index],
            self._caches[index].mib,
            count,
            len(cpus),
            next((cpu for cpu in reversed(cores[index]) if cpu not in busy), None),
            relays[key].folder.path,
            pids,
            limit if partitions else None,
            partial(partitions.bytes_moved, attempt) if partitions else lambda: None,
        )
        window = self._settings.profile_window_seconds
        self._profilers[key] = profiler = Profiler(subject, window, self._idle)
        threading.Thread(target=self._run, args=(key, profiler), daemon=True).start()

    def _run(self, key: str, profiler: Profiler) -> None:
        sweep = Sweep()
        try:
            sweep = profiler.sweep()
        finally:
            with self._lock:
                if not profiler.cancelled.is_set():
                    self._sweeps[key] = sweep
                    self._sampled.pop(_attempt(key), None)
                    self._apply()

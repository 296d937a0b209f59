"""Sampling a running job's speed with more and less cache."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from mlsched.cache.node import counters, load
from mlsched.model import metrics
from mlsched.model.cache import CacheDomain, CachePoint, CacheProfile, condense

#: In sampling windows: the longest wait for a job's first report, and for the whole profile.
_STARTUP, _LONGEST = 12, 30
#: Smaller relative changes in the load's read rate count as noise.
_NOTICEABLE = 0.1


class ProfiledJob(NamedTuple):
    """A job that has a cache domain to itself, and the means to observe it."""

    domain: CacheDomain
    #: The size of the whole cache, of which the node may have only a part.
    cache_mib: float
    #: The job's cores in this domain, and on the whole node.
    cores: int
    all_cores: int
    spare_cpu: int | None
    #: Reads the latest lines of the reporting task's metrics file.
    latest_reports: Callable[[], bytes]
    pids: Callable[[], list[int]]
    #: With resctrl, `limit` restricts the job to so many ways and returns whether that worked.
    limit: Callable[[int], bool] | None
    bytes_moved: Callable[[], int | None]


class _GivenUp(Exception):
    pass


class Profiler:
    def __init__(self, job: ProfiledJob, window: float, idle: load.Calibration | None) -> None:
        self._job, self._window, self._idle = job, window, idle
        self._has_counters = counters.exist()
        self._deadline = time.monotonic() + _LONGEST * window
        self.cancelled = threading.Event()

    def profile(self) -> CacheProfile:
        """Sample the job at each cache size. The result is empty if it shows no speed in time."""
        job = self._job
        can_vary = job.limit is not None or job.spare_cpu is not None
        levels = job.domain.sampled_ways()
        levels = levels if can_vary else levels[:1] * 3
        try:
            self._await_start()
            samples = [self._sample(ways, lowest=ways == min(levels)) for ways in levels]
            takes, bandwidth = (0.0, 0.0) if job.limit else self._pressure()
        except (_GivenUp, OSError):
            return CacheProfile()
        points, noise = condense([s._replace(bandwidth=s.bandwidth or bandwidth) for s in samples])
        return CacheProfile(
            points,
            "ipc" if self._has_counters else "steps",
            "resctrl" if job.limit else "load",
            noise,
            takes,
        )

    def _pause(self, seconds: float) -> None:
        if self.cancelled.wait(seconds) or time.monotonic() > self._deadline:
            raise _GivenUp

    def _position(self) -> tuple[float, float] | None:
        """The time and step of the job's latest report."""
        reports = metrics.parse_lines(self._job.latest_reports())
        return max(((r["time"] or 0, r["step"] or 0) for r in reports), default=None)

    def _await_start(self) -> None:
        """Wait for the first report, since imports and data loading are not typical of a run."""
        until = time.monotonic() + self._window * (_STARTUP / 2 if self._has_counters else _STARTUP)
        while not self._position() and time.monotonic() < until:
            self._pause(self._window / 10)
        if not (self._has_counters or self._position()):
            raise _GivenUp

    def _report_after(self, moment: float, step: float) -> tuple[float, float]:
        while not (found := self._position()) or found[0] < moment or found[1] <= step:
            self._pause(self._window / 20)
        return found

    @contextmanager
    def _held_to(self, ways: int, lowest: bool) -> Iterator[None]:
        job, domain = self._job, self._job.domain
        if job.limit and not job.limit(ways):
            raise _GivenUp
        with ExitStack() as stack:
            if ways < domain.ways and job.spare_cpu is not None:
                streams = lowest or job.limit
                size = load.STREAMED if streams else 1 - ways / domain.ways
                stack.enter_context(load.reading(job.spare_cpu, size * job.cache_mib)).rate()
            self._pause(self._window / 10)
            if job.limit:
                stack.close()  # a mask evicts nothing, so the load only had to flush the other ways
            yield

    def _sample(self, ways: int, lowest: bool) -> CachePoint:
        job = self._job
        with self._held_to(ways, lowest):
            began, before = time.monotonic(), job.bytes_moved()
            speed, missed = self._ipc() if self._has_counters else (self._step_rate(), 0.0)
            seconds, after = time.monotonic() - began, job.bytes_moved()
        moved = missed if before is None or after is None else max(0, after - before)
        mib = job.domain.mib * ways / job.domain.ways
        return CachePoint(mib / job.cores, speed, moved / seconds / 1e6 / job.all_cores)

    def _ipc(self) -> tuple[float, float]:
        """Instructions per cycle over one window, and the bytes that missed the cache."""
        with counters.counting(self._job.pids()) as totals:
            self._pause(self._window)
        instructions, cycles, misses = totals
        if not (instructions and cycles):
            raise _GivenUp
        return instructions / cycles, misses * counters.LINE_BYTES

    def _step_rate(self) -> float:
        began, first = self._report_after(time.time(), -1)
        ended, last = self._report_after(began + self._window, first)
        return (last - first) / (ended - began)

    def _pressure(self) -> tuple[float, float]:
        """Estimate the cache and bandwidth that each core takes, from how it slows the load."""
        job, idle = self._job, self._idle
        if job.spare_cpu is None or idle is None:
            return 0.0, 0.0
        rates = []
        for size in (load.CACHED, load.STREAMED):
            with load.reading(job.spare_cpu, size * job.cache_mib) as reader:
                reader.rate()
                self._pause(self._window / 2)
                rates.append(reader.rate())
        evicted, lost = (
            share if share > _NOTICEABLE else 0.0
            for share in (idle.evicted(rates[0]), 1 - rates[1] / idle.streamed)
        )
        domain = job.domain
        return evicted * domain.mib / job.cores, lost * domain.bandwidth / job.cores

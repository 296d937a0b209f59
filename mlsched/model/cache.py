"""Records of last-level cache and memory bandwidth: capacity, allocations and profiles."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from msgspec import Struct

DEFAULT_TOLERANCE = 0.9
#: The shares of a cache at which a job is sampled, in order. The full cache is repeated, so that
#: drift in the job's own speed is measured as noise.
SAMPLED_SHARES = (1.0, 0.65, 0.4, 1.0, 0.2, 0.1, 1.0)


class CacheDomain(Struct, frozen=True, omit_defaults=True):
    """One last-level cache of a node."""

    id: int
    ways: int
    mib: float
    #: In MB/s. 0 until it has been measured, and then nothing is booked.
    bandwidth: int = 0
    #: The minimum ways of a partition, and the ways left for jobs without a partition.
    min_ways: int = 1
    kept: int = 0

    @property
    def bookable(self) -> int:
        return self.ways - self.kept

    def sampled_ways(self) -> list[int]:
        some = (max(self.min_ways, round(share * self.ways)) for share in SAMPLED_SHARES)
        return [ways if ways >= self.ways else min(ways, self.bookable) for ways in some]


class CacheShare(Struct, frozen=True, omit_defaults=True):
    """What a job books in one cache domain. One of its tasks there holds it for the whole job."""

    domain: int
    ways: int = 0
    bandwidth: int = 0
    #: Whether no other job may have a core there.
    alone: bool = False


class CachePoint(NamedTuple):
    """One sample of a cache profile. `mib` and `bandwidth` are per core."""

    mib: float
    speed: float
    bandwidth: float


class CacheProfile(Struct, frozen=True, omit_defaults=True):
    """How a program ran with more and less cache, while it had its domain to itself."""

    #: Sorted by cache size. Empty if the program's speed could not be measured.
    points: tuple[CachePoint, ...] = ()
    #: Instructions a cycle, or steps a second.
    measure: Literal["ipc", "steps"] = "steps"
    #: Whether cache was withheld by a mask, or taken by a program on another core.
    method: Literal["resctrl", "load"] = "resctrl"
    #: The deviation between samples of the whole cache, as a share of their mean.
    noise: float = 0.0
    #: The cache per core that the program occupies when no mask limits it.
    takes_mib: float = 0.0
    #: The scheduler fills in the rest. `size` is the job's tasks and their cores.
    size: tuple[int, int] = (1, 1)
    spread: int = 1
    at: float = 0.0


def share_out(ways: int, booked: Sequence[int]) -> list[int]:
    """Give each job the ways that it booked, plus an equal part of the unbooked ways."""
    each, rest = divmod(ways - sum(booked), len(booked) or 1)
    return [own + each + (index < rest) for index, own in enumerate(booked)]


def condense(samples: Sequence[CachePoint]) -> tuple[tuple[CachePoint, ...], float]:
    """Average samples into points whose speed never falls as cache grows. Also return the noise."""
    from statistics import fmean, pstdev  # slow to load, and every command loads this module

    sizes = sorted({sample.mib for sample in samples}, reverse=True)
    groups = [[sample for sample in samples if sample.mib == mib] for mib in sizes]
    speeds = accumulate((fmean(s.speed for s in group) for group in groups), min)
    points = [
        CachePoint(mib, speed, fmean(s.bandwidth for s in group))
        for mib, speed, group in zip(sizes, speeds, groups, strict=True)
    ]
    return tuple(reversed(points)), pstdev(s.speed for s in groups[0]) / points[0].speed

"""Deriving the cache and bandwidth that a program needs from its cache profiles."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from mlsched.model.cache import DEFAULT_TOLERANCE, CacheDomain, CachePoint, CacheProfile, CacheShare
from mlsched.model.family import Family
from mlsched.model.settings import Settings
from mlsched.model.spec import JobSpec

#: Bookings use only this part of the slowdown that a job tolerates. The rest covers errors in the
#: profile, and neighbours' bandwidth, which a cache mask does not limit.
_PLANNED = 1 / 3
#: A run that showed no speed may have been a short test, so another is tried this soon.
_RETRY_SECONDS = 3600.0


class Need(NamedTuple):
    """What each core of a job needs. If `mib` is unknown, it gets a share by its core count."""

    mib: float | None = None
    bandwidth: float = 0.0
    #: Relative to the job's speed when compact and alone.
    speed: float = 1.0
    alone: bool = False

    def share(self, domain: CacheDomain, cores: int, all_cores: int) -> CacheShare:
        if self.alone:
            return CacheShare(domain.id, domain.bookable, domain.bandwidth, alone=True)
        if self.mib is None:
            ways, bandwidth = (
                domain.bookable * cores // all_cores,
                domain.bandwidth * cores // all_cores,
            )
            return CacheShare(domain.id, ways if ways >= domain.min_ways else 0, bandwidth)
        ways = math.ceil(round(self.mib * cores * domain.ways / domain.mib, 3))
        return CacheShare(
            domain.id,
            ways and min(max(ways, domain.min_ways), domain.bookable),
            min(round(self.bandwidth * cores), domain.bandwidth),
        )


UNKNOWN, ALONE = Need(), Need(alone=True)


def size_of(spec: JobSpec) -> tuple[int, int]:
    return spec.task_count, spec.cpus or 1


def profiles_of(spec: JobSpec, family: Family) -> dict[int, CacheProfile]:
    """The family's profiles for jobs of this size, by spread."""
    return {profile.spread: profile for profile in family.profiles if profile.size == size_of(spec)}


def is_stale(profile: CacheProfile, settings: Settings, now: float) -> bool:
    age = settings.profile_age_seconds
    return now - profile.at > (age if profile.points else min(age, _RETRY_SECONDS))


def at(profile: CacheProfile, mib: float) -> CachePoint:
    """Interpolate the profile at `mib`. Beyond either end, the nearest point holds."""
    for low, high in pairwise(profile.points):
        if mib <= high.mib:
            part = max(0.0, (mib - low.mib) / (high.mib - low.mib))
            return CachePoint(*(a + part * (b - a) for a, b in zip(low, high, strict=True)))
    return profile.points[-1]


def _least_mib(profile: CacheProfile, speed: float) -> float:
    """The least cache that gives the speed, or failing that the most that was sampled."""
    if profile.points[0].speed >= speed:
        return profile.points[0].mib
    for low, high in pairwise(profile.points):
        if high.speed >= speed:
            return low.mib + (high.mib - low.mib) * (speed - low.speed) / (high.speed - low.speed)
    return profile.points[-1].mib


def needs(profiles: Mapping[int, CacheProfile], tolerance: float | None) -> dict[int, Need]:
    """The need at each spread where the job keeps `tolerance` of its compact, exclusive speed."""
    if not ((compact := profiles.get(1)) and compact.points):
        return {}
    reference, slack = compact.points[-1].speed, 1 - (tolerance or DEFAULT_TOLERANCE)
    wanted, found = reference * (1 - _PLANNED * slack), {}
    for spread, profile in profiles.items():
        if not profile.points or profile.measure != compact.measure:
            continue
        if profile.points[-1].speed >= wanted:
            least = profile.points[0]
            indifferent = len(profile.points) > 1 and least.speed >= wanted
            mib = 0.0 if indifferent else _least_mib(profile, wanted)
            point = at(profile, mib)
            found[spread] = Need(
                max(mib, profile.takes_mib), point.bandwidth, profile.points[-1].speed / reference
            )
    return found

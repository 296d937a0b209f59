"""Quotas, amounts of resources, and fair-share usage."""

from typing import NamedTuple

from msgspec import Struct

from mlsched.model import wording

DAY_SECONDS = 86400


class Quota(Struct, frozen=True, omit_defaults=True):
    """The most that one user's jobs may hold at once. A shared GPU counts as a whole one."""

    gpus: int | None = None
    cpus: int | None = None
    jobs: int | None = None

    def describe(self) -> str:
        limits = ((self.gpus, "GPU"), (self.cpus, "core"), (self.jobs, "job"))
        return ", ".join(wording.count(n, noun) for n, noun in limits if n is not None)


class Amount(NamedTuple):
    gpus: float = 0
    cpus: float = 0
    jobs: float = 0

    def plus(self, other: "Amount", times: float = 1) -> "Amount":
        return Amount(
            self.gpus + times * other.gpus,
            self.cpus + times * other.cpus,
            self.jobs + times * other.jobs,
        )

    def within(self, other: "Amount") -> bool:
        """Whether this amount fits in `other`, in which a negative limit counts as zero."""
        return all(mine <= max(0, theirs) + 1e-6 for mine, theirs in zip(self, other, strict=True))


def allowance(quota: Quota, held: Amount) -> Amount:
    limits = (quota.gpus, quota.cpus, quota.jobs)
    return Amount(*(float("inf") if n is None else n for n in limits)).plus(held, -1)


class FairShareUsage(Struct, array_like=True):
    """A user's past use, decayed."""

    #: Usage beyond an equal share while others waited, in seconds of the whole cluster.
    excess: float = 0.0
    #: The user's mean share of the cluster, whether or not anyone waited.
    use: float = 0.0


class FairShares(Struct):
    at: float = 0.0
    users: dict[str, FairShareUsage] = {}


def by_day(start: float, end: float) -> dict[int, float]:
    """The seconds of a span that fall on each UTC day, counted from 1970."""
    days = range(int(start // DAY_SECONDS), int(end // DAY_SECONDS) + 1) if end > start else ()
    return {d: min(end, (d + 1) * DAY_SECONDS) - max(start, d * DAY_SECONDS) for d in days}

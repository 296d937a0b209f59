"""Predicting a job's length from the jobs that are like it, whether they have ended or still run.

Each of these groups corrects the one before, as far as its number of jobs allows: all jobs of its
size, its owner's jobs, its family, its family's jobs of its size, the nearest of those in time of
submission, and its burst. A burst is jobs that were submitted together, such as a sweep.
"""

import math
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from itertools import islice
from weakref import WeakValueDictionary

from mlsched.model.family import Family
from mlsched.model.job import Job
from mlsched.scheduling.predict.survival import (
    PRIOR,
    Counts,
    Outlook,
    Survival,
    bin_of,
    position_of,
)

#: A burst takes the jobs that are submitted within this time of its first.
BURST_SECONDS = 600.0
#: For how many jobs each group's estimate counts, against the next group's own jobs.
_GROUP_WEIGHT, _NEARBY_WEIGHT, _BURST_WEIGHT = 2.0, 3.0, 1.0
_NEARBY_JOBS = 16
#: A group's counts are halved after this many ends, so that habits may change.
_REMEMBERED_ENDS = 1000
_BURSTS_KEPT = 20_000
_HABIT_JOBS, _FAMILIAR_ENDS = 20, 5
#: A burst's queued jobs keep their rank, and so their order, until its outlook moves by this ratio.
_STEP = 1.25
#: Then this many of them are reranked at once. The rest follow as their priorities fall due.
_RERANKED = 200

#: A family, GPUs for each worker, and workers.
_Key = tuple[str, int, int]


def _key(job: Job) -> _Key:
    spec = job.spec
    return job.family, spec.gpus, spec.worker_range[0] if spec.worker_range else spec.workers


class _Burst:
    __slots__ = (
        "at",
        "ended",
        "fresh",
        "kind",
        "reviewed",
        "running",
        "seen",
        "survival",
        "waiting",
    )

    def __init__(self, kind: "_Kind", at: float) -> None:
        self.kind, self.at = kind, at
        #: The number of its jobs that ended in each bin, and how far each other has run.
        self.ended: dict[int, int] = {}
        self.running: dict[str, float] = {}
        #: Its jobs that have not started, oldest first.
        self.waiting: dict[str, None] = {}
        #: The latest forecast, and the count of its kind's changes when that was made.
        self.survival: Survival | None = None
        self.seen = 0
        #: The forecast that was last considered for its waiting jobs, and the one that ranks them.
        self.reviewed: Survival | None = None
        self.fresh: tuple[Survival, Outlook] | None = None

    @property
    def started(self) -> int:
        return sum(self.ended.values()) + len(self.running)


class _Kind:
    """A family's jobs of one size."""

    def __init__(self, key: _Key, groups: list[Counts]) -> None:
        self.key, self.groups = key, groups
        self.bursts: list[_Burst] = []
        self.times: list[float] = []
        self.changes = 0

    def burst(self, submitted_at: float) -> _Burst:
        position = bisect_right(self.times, submitted_at)
        if not position or submitted_at > self.times[position - 1] + BURST_SECONDS:
            self.times.insert(position, submitted_at)
            self.bursts.insert(position, _Burst(self, submitted_at))
            position += 1
        return self.bursts[position - 1]

    def around(self, burst: _Burst) -> Iterator[_Burst]:
        """The burst, and then the others from the nearest in time."""
        times = self.times
        after = bisect_right(times, burst.at)
        before = after - 1
        while before >= 0 or after < len(times):
            is_earlier = after == len(times) or (
                before >= 0 and burst.at - times[before] <= times[after] - burst.at
            )
            yield self.bursts[before if is_earlier else after]
            before, after = before - is_earlier, after + (not is_earlier)


class Lengths:
    def __init__(self, families: Mapping[str, Family], recall_seconds: float) -> None:
        #: Another burst counts half when it was submitted this much earlier or later.
        self.recall_seconds = recall_seconds
        #: Whether a family also learns from other families' jobs. The simulator can forbid it.
        self.is_pooled = True
        self._kinds: dict[_Key, _Kind] = {}
        self._groups = WeakValueDictionary[object, Counts]()
        self._bursts: dict[str, _Burst] = {}
        self._over: deque[_Burst] = deque()
        self._preemptible: dict[str, float] = {}
        #: The waiting jobs whose outlook has moved since they were last taken from here.
        self.moved: list[str] = []
        for name, family in families.items():
            for run in family.runs:
                burst = self._kind((name, run.gpus, run.workers)).burst(run.submitted_at)
                self._count_end(burst, bin_of(run.seconds))
        self._over.extend(burst for kind in self._kinds.values() for burst in kind.bursts)

    def _kind(self, key: _Key) -> _Kind:
        if key not in self._kinds:
            names = (key[1:], key[0].partition("/")[:2], key[0], key)[0 if self.is_pooled else 2 :]
            groups = [self._groups.get(name) or Counts() for name in names]
            self._groups.update(zip(names, groups, strict=True))
            self._kinds[key] = _Kind(key, groups)
        return self._kinds[key]

    def add(self, job: Job) -> None:
        if not job.spec.persistent:
            burst = self._bursts[job.id] = self._kind(_key(job)).burst(job.submitted_at)
            burst.waiting[job.id] = None
            if job.spec.resumes or not job.spec.preemptible:
                self.note_habit(job.user, job.spec.preemptible)

    def note_habit(self, user: str, is_preemptible: bool) -> None:
        share = self._preemptible.get(user, 0.0)
        self._preemptible[user] = share + (is_preemptible - share) / _HABIT_JOBS

    def preemptible_share(self, user: str) -> float:
        """How many of the user's recent jobs could go on elsewhere, to the nearest quarter."""
        return round(4 * self._preemptible.get(user, 0.0)) / 4

    def observe(self, job: Job, now: float) -> None:
        """Note how long a job has run so far."""
        if not (job.attempts and (burst := self._bursts.get(job.id))):
            return
        before, after = burst.running.get(job.id), position_of(job.run_seconds(now))
        if before != after:
            burst.waiting.pop(job.id, None)
            burst.running[job.id] = after
            for counts in burst.kind.groups:
                counts.add_running(after, 1)
                if before is not None:
                    counts.add_running(before, -1)
            if int(after) > int(before or 0):
                self._note_change(burst)

    def remove(self, job: Job, now: float) -> None:
        """Note a job's end. A failure or a cancellation frees hardware too, so it counts."""
        if not (burst := self._bursts.pop(job.id, None)):
            return
        burst.waiting.pop(job.id, None)
        if (before := burst.running.pop(job.id, None)) is not None:
            for counts in burst.kind.groups:
                counts.add_running(before, -1)
        if job.started_at is not None:
            self._count_end(burst, bin_of(job.run_seconds(now)))
            self._note_change(burst)
        if not (burst.waiting or burst.running):
            burst.survival = burst.reviewed = burst.fresh = None
            self._over.append(burst)
            while len(self._over) > _BURSTS_KEPT:
                self._forget(self._over.popleft())

    def _count_end(self, burst: _Burst, index: int) -> None:
        burst.ended[index] = burst.ended.get(index, 0) + 1
        for counts in burst.kind.groups:
            counts.ended[index] += 1
            if sum(counts.ended) > _REMEMBERED_ENDS:
                counts.ended = [count / 2 for count in counts.ended]

    def _forget(self, burst: _Burst) -> None:
        kind = burst.kind
        position = bisect_right(kind.times, burst.at) - 1
        if (
            position >= 0
            and kind.bursts[position] is burst
            and not (burst.waiting or burst.running)
        ):
            del kind.times[position], kind.bursts[position]
            if not kind.bursts:
                del self._kinds[kind.key]

    def _note_change(self, burst: _Burst) -> None:
        """Have one waiting job of each nearby burst reranked, which shows if the rest must be."""
        burst.kind.changes += 1
        for near in islice(burst.kind.around(burst), 5):
            if self._is_outdated(near):
                self.moved += islice(near.waiting, 1)

    def _is_outdated(self, burst: _Burst) -> bool:
        return burst.kind.changes - burst.seen > burst.started / 8

    def _latest(self, burst: _Burst) -> Survival:
        if burst.survival is None or self._is_outdated(burst):
            burst.survival, burst.seen = self._forecast(burst), burst.kind.changes
        return burst.survival

    def _forecast(self, burst: _Burst) -> Survival:
        hazards, nearby, close, seen = PRIOR, Counts(), Counts(), 0
        for counts in burst.kind.groups:
            hazards = counts.hazards(hazards, _GROUP_WEIGHT)
        for near in islice(burst.kind.around(burst), 4 * _NEARBY_JOBS):
            if not (started := near.started):
                continue
            # One large burst is one decision of its owner's, and says little about the next.
            share = 1.0 if near is burst else min(1.0, (_NEARBY_JOBS - seen) / started)
            weight = share / (1 + abs(near.at - burst.at) / self.recall_seconds)
            for index, count in near.ended.items():
                nearby.ended[index] += share * count
                close.ended[index] += weight * count
            for position, count in Counter(near.running.values()).items():
                nearby.add_running(position, share * count)
                close.add_running(position, weight * count)
            if (seen := seen + started) >= _NEARBY_JOBS:
                break
        return Survival(close.hazards(nearby.hazards(hazards, _NEARBY_WEIGHT), _BURST_WEIGHT))

    def review(self, job: Job) -> None:
        """Before a waiting job is ranked: adopt its burst's latest forecast, if that has moved."""
        if job.attempts or not (burst := self._bursts.get(job.id)):
            return
        if (survival := self._latest(burst)) is burst.reviewed:
            return
        outlook, burst.reviewed = survival.outlook(), survival
        if burst.fresh:
            ratios = (new / old for new, old in zip(outlook, burst.fresh[1], strict=True))
            if all(abs(math.log(ratio)) < math.log(_STEP) for ratio in ratios):
                return
            self.moved += islice(burst.waiting, _RERANKED)
        burst.fresh = survival, outlook

    def is_familiar(self, job: Job) -> bool:
        """Whether enough of its family's jobs of its size have ended to count on the forecast."""
        burst = self._bursts.get(job.id)
        return burst is not None and sum(burst.kind.groups[-1].ended) >= _FAMILIAR_ENDS

    def survival(self, job: Job) -> Survival:
        if not (burst := self._bursts.get(job.id)):
            return Survival(PRIOR)
        return burst.fresh[0] if burst.fresh and not job.attempts else self._latest(burst)

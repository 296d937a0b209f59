"""The batcher: which queries are admitted, how they are split and joined, and where they run.

It reads no clock and does no I/O. The gateway and the simulation both drive it.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Generic, NamedTuple, TypeVar

from mlsched.serving.catalogue import MAX_SIZE
from mlsched.serving.latency import Profile
from mlsched.serving.service import Tuning

#: A query is refused if its expected latency exceeds `TIMEOUT` times the target. The factor falls
#: to `LEAST_TIMEOUT` as the refused share nears `OVERLOADED`, so bursts queue and overloads shed.
TIMEOUT, LEAST_TIMEOUT, OVERLOADED = 1.6, 0.7, 0.25
#: Under overload, a waiting query is given up once it would take this many times the target.
STALE = 1.2
#: The factor for real queries while the tuner's queries compete with them.
TIMEOUT_IN_TRIALS = 20.0
#: The weight of each query in the moving average of refusals.
_RECENT = 1 / 16
#: A batch of several queries takes at most this share of the target.
JOINED_SHARE = 0.25
#: Roughly what it takes to hand a batch to an engine and get it back.
HANDOVER_SECONDS = 0.0005
#: A threshold that no query reaches.
NEVER = MAX_SIZE + 1
T = TypeVar("T")


class Setting(NamedTuple):
    batch: int
    threshold: int = NEVER


@dataclass(slots=True, eq=False)
class Query(Generic[T]):
    size: int
    batch: int
    content: T
    #: When it arrived.
    at: float = 0.0
    #: Set for the tuner's queries, which wait behind all real ones.
    is_trial: bool = False
    #: Only queries of one kind are joined.
    kind: Hashable = None
    #: If its size is in tokens: the tokens before each item, and then the total.
    offsets: Sequence[int] = ()
    unfinished: int = 0
    has_started: bool = False


@dataclass(slots=True, eq=False)
class Piece(Generic[T]):
    query: Query[T]
    #: The range of the query's items.
    start: int
    stop: int
    size: int
    expected_seconds: float
    joins: bool


class WorkQueue(Generic[T]):
    """A queue in front of engines of one kind."""

    def __init__(self, profile: Profile, slo_seconds: float, *, cuts: bool, joins: bool) -> None:
        self.profile, self.engines = profile, 0
        self._slo_seconds, self._cuts, self._joins = slo_seconds, cuts, joins
        # Each pair is indexed by `is_trial`.
        self._queues: tuple[deque[Piece[T]], deque[Piece[T]]] = (deque(), deque())
        self._queued_seconds, self._running_seconds = [0.0, 0.0], [0.0, 0.0]
        self._running, self._refused = [0, 0], [0.0, 0.0]
        #: How much longer recent batches took than the profile says.
        self._slowdown = 1.0

    def _cut(self, size: int, batch: int) -> tuple[int, float]:
        """The number of pieces, and the time of each."""
        count = math.ceil(size / batch) if self._cuts else 1
        return count, self.profile.at(size / count) + HANDOVER_SECONDS

    def _own_seconds(self, query: Query[Any]) -> float:
        """The query's time on idle engines, capped at the target so a large query can queue."""
        count, each = self._cut(query.size, query.batch)
        return min(
            math.ceil(count / max(1, self.engines)) * each * self._slowdown, self._slo_seconds
        )

    def admits(self, query: Query[Any], in_trials: bool) -> bool:
        is_trial, engines = query.is_trial, max(1, self.engines)
        ahead = 1 + is_trial
        if not any(self._queues[:ahead]) and sum(self._running[:ahead]) < engines:
            return True
        work = sum(self._queued_seconds[:ahead]) + sum(self._running_seconds[:ahead]) / 2
        # Whatever the profile says, a query is likely to wait as long as the oldest one has.
        queue = self._queues[is_trial]
        wait = max(work * self._slowdown / engines, query.at - queue[0].query.at if queue else 0)
        overload = min(1, self._refused[is_trial] / OVERLOADED)
        timeout = TIMEOUT - (TIMEOUT - LEAST_TIMEOUT) * overload
        timeout = TIMEOUT_IN_TRIALS if in_trials and not is_trial else timeout
        if wait + self._own_seconds(query) <= timeout * self._slo_seconds:
            return True
        self._refused[is_trial] += _RECENT * (1 - self._refused[is_trial])
        return False

    def add(self, query: Query[T]) -> None:
        """Queue the query in equal pieces, since the largest piece decides when it is done."""
        count, offsets = self._cut(query.size, query.batch)[0], query.offsets
        offsets = offsets or range(query.size + 1)
        cuts = sorted({bisect_left(offsets, query.size * n // count) for n in range(count + 1)})
        query.unfinished, joins = len(cuts) - 1, self._joins and len(cuts) == 2
        self._refused[query.is_trial] *= 1 - _RECENT
        for start, stop in pairwise(cuts):
            size = offsets[stop] - offsets[start]
            seconds = self.profile.at(size) + HANDOVER_SECONDS
            self._queues[query.is_trial].append(Piece(query, start, stop, size, seconds, joins))
            self._queued_seconds[query.is_trial] += seconds

    def expire(self, now: float) -> list[Query[T]]:
        """Under overload, remove and return the waiting queries that would finish too late."""
        expired = []
        for is_trial, queue in enumerate(self._queues):
            while queue and self._refused[is_trial] > OVERLOADED / 2:
                query = queue[0].query
                seconds = now - query.at + self._own_seconds(query)
                if query.has_started or seconds <= STALE * self._slo_seconds:
                    break
                pieces = [queue.popleft() for _ in range(query.unfinished)]
                self._queued_seconds[is_trial] -= sum(piece.expected_seconds for piece in pieces)
                expired.append(query)
        return expired

    def take(self, planned: int | None = None) -> list[Piece[T]]:
        """The next batch, if there is one. Nothing is held back in the hope of a fuller one.

        A replica joins up to its `planned` batch size, whose latency the plan has allowed for.
        """
        if not (queue := self._queues[0] or self._queues[1]):
            return []
        batch = [first := queue.popleft()]
        size = first.size
        while queue and self._may_join(first, queue[0], size := size + queue[0].size, planned):
            batch.append(queue.popleft())
        for piece in batch:
            piece.query.has_started = True
        self._queued_seconds[first.query.is_trial] -= self._count(batch, +1)
        return batch

    def _may_join(self, first: Piece[T], other: Piece[T], size: int, planned: int | None) -> bool:
        if not (first.joins and other.joins and first.query.kind == other.query.kind):
            return False
        if planned:
            return size <= planned
        is_quick = self.profile.at(size) * self._slowdown <= JOINED_SHARE * self._slo_seconds
        return is_quick and (size <= first.query.batch or not self._cuts)

    def _count(self, batch: list[Piece[T]], sign: int) -> float:
        is_trial, seconds = batch[0].query.is_trial, sum(p.expected_seconds for p in batch)
        self._running[is_trial] += sign
        self._running_seconds[is_trial] += sign * seconds
        return seconds

    def finish(self, batch: list[Piece[T]], seconds: float) -> None:
        expected = self._slowdown * self._count(batch, -1)
        weight = min(0.2, max(0.01, expected / (2 * self._slo_seconds * max(1, self.engines))))
        # Bounded, so that one stall of the machine does not make the queue refuse everything.
        self._slowdown *= min(1.5, 1 + weight * (seconds / expected - 1))

    def put_back(self, batch: list[Piece[T]]) -> None:
        """Requeue a batch at the front, to run piece by piece so that a bad query fails alone."""
        self._queued_seconds[batch[0].query.is_trial] += self._count(batch, -1)
        for piece in reversed(batch):
            piece.joins = False
            self._queues[piece.query.is_trial].appendleft(piece)

    def abandon(self, batch: list[Piece[T]]) -> None:
        self._count(batch, -1)

    def drain(self) -> list[Query[T]]:
        """Remove every query that waits."""
        queries: dict[Query[T], None] = {}
        while batch := self.take():
            self.abandon(batch)
            queries |= dict.fromkeys(piece.query for piece in batch)
        return list(queries)


class Batcher(Generic[T]):
    """A model's work queues: one for the cores, and one for accelerators if there are any."""

    def __init__(self, profile: Profile, slo_seconds: float, splits: bool) -> None:
        self._slo_seconds, self._splits = slo_seconds, splits
        self.cores: WorkQueue[T] = WorkQueue(profile, slo_seconds, cuts=splits, joins=splits)
        self.accelerators: WorkQueue[T] | None = None

    def open_accelerators(self, profile: Profile) -> WorkQueue[T]:
        if self.accelerators is None:
            self.accelerators = WorkQueue(
                profile, self._slo_seconds, cuts=False, joins=self._splits
            )
        return self.accelerators

    def setting(self, tuning: Tuning) -> Setting:
        """Fill in what `tuning` leaves open: the smallest batch with nearly the least cost per
        item, and as the threshold the first size at which an accelerator is faster."""
        cores, threshold = self.cores.profile, NEVER
        costs = {size: (cores.at(size) + HANDOVER_SECONDS) / size for size in cores.sizes}
        fair, best = (
            min(size for size, cost in costs.items() if cost <= excess * min(costs.values()))
            for excess in (1.2, 1.07)
        )
        # The last few percent are not worth a batch that takes much of the target.
        quick = (n for n in costs if n <= best and cores.at(n) <= JOINED_SHARE * self._slo_seconds)
        batch = max([fair, *quick])
        if self.accelerators:
            other = self.accelerators.profile
            sooner = (size for size in other.sizes if other.at(size) < cores.at(size))
            threshold = tuning.threshold or next(sooner, NEVER)
        return Setting(tuning.batch or batch, threshold)

    def choose(
        self, query: Query[Any], threshold: int, in_trials: bool = False
    ) -> WorkQueue[T] | None:
        """The queue that admits the query, or None if it is to be refused."""
        offloads = self.accelerators and self.accelerators.engines and query.size >= threshold
        queues = (self.accelerators if offloads else None, self.cores)
        return next((each for each in queues if each and each.admits(query, in_trials)), None)

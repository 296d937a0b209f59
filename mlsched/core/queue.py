"""Queued jobs, in lanes of jobs that need the same things.

When the first job of a lane cannot start, neither can the rest. So a round costs what the number
of different requests makes it cost, however many jobs wait.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from sys import intern

from mlsched.model.job import Job

_Entry = tuple[float, float, int, int, str]


def _entry(job: Job) -> _Entry:
    return (-job.priority.value, *job.serial, job.id)


def _needs_idle_gpu(job: Job) -> bool:
    return bool(job.spec.gpus) and not job.spec.gpu_mem_mib


def demand_of(job: Job) -> str:
    """All that decides whether it fits, but for its owner."""
    spec = job.spec
    return _spelled(
        spec.cpus,
        spec.gpus,
        spec.gpu_mem_mib,
        spec.mem_mib,
        spec.task_count > 1 and f"{spec.workers}+{spec.servers}",
        spec.preemptible and "preemptible",
        spec.time_seconds and "limited",
        job.storage,
        tuple(sorted(job.task_storage.items())),
        spec.is_elastic and spec.ranges,
        tuple(sorted(spec.require.items())),
    )


@lru_cache(4096)
def _spelled(*parts: object) -> str:
    return " ".join(str(part or "-") for part in parts)


def split_lane(lane: str) -> tuple[str, str]:
    """Its user and its demand."""
    user, _, demand = lane.split(" ", 2)
    return user, demand


class Queue:
    def __init__(self, by_program: bool) -> None:
        #: Whether programs differ in what they need, as they do in cache.
        self._by_program = by_program
        self._lanes: dict[str, list[_Entry]] = {}
        self._entries: dict[str, tuple[str, _Entry, Job]] = {}
        self._families: dict[str, dict[str, None]] = {}
        #: The lanes of each user who has any.
        self.users: dict[str, set[str]] = {}
        #: The same for each demand.
        self.demands: dict[str, set[str]] = {}
        #: The lanes that no round has looked into yet.
        self.new: dict[str, None] = {}
        #: How many of the jobs could start although no GPU is idle.
        self.frugal = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._entries

    def add(self, job: Job) -> None:
        demand = demand_of(job)
        if self._by_program:
            demand += f" {job.spec.tolerance} {job.family}"
        job.lane = intern(f"{job.user} {job.spec.urgency} {demand}")
        if job.lane not in self._lanes:
            self.demands.setdefault(demand, set()).add(job.lane)
            self.users.setdefault(job.user, set()).add(job.lane)
            self.new[job.lane] = None
        insort(self._lanes.setdefault(job.lane, []), entry := _entry(job))
        self._entries[job.id] = (job.lane, entry, job)
        self._families.setdefault(job.family, {})[job.id] = None
        self.frugal += not _needs_idle_gpu(job)

    def remove(self, job: Job) -> None:
        lane, entry, _ = self._entries.pop(job.id)
        entries = self._lanes[lane]
        del entries[bisect_left(entries, entry)]
        if not entries:
            del self._lanes[lane]
            self.new.pop(lane, None)
            for index, key in zip((self.users, self.demands), split_lane(lane), strict=True):
                index[key].remove(lane)
                if not index[key]:
                    del index[key]
        job.lane = None
        del self._families[job.family][job.id]
        if not self._families[job.family]:
            del self._families[job.family]
        self.frugal -= not _needs_idle_gpu(job)

    def of_family(self, family: str) -> Collection[str]:
        """Their ids, in the order in which they joined the queue."""
        return self._families.get(family, ())

    def reorder(self, job: Job) -> None:
        """After a change of its priority."""
        lane, old, _ = self._entries[job.id]
        entries = self._lanes[lane]
        del entries[bisect_left(entries, old)]
        insort(entries, entry := _entry(job))
        self._entries[job.id] = (lane, entry, job)

    def refile(self, job: Job) -> None:
        """After a change to what chooses its lane."""
        if job.id in self._entries:
            self.remove(job)
            self.add(job)

    @property
    def lanes(self) -> Collection[str]:
        return self._lanes.keys()

    def first_entry(self, lane: str) -> _Entry:
        """For sorting lanes by their first jobs."""
        return self._lanes[lane][0]

    def head(self, lane: str) -> Job:
        return self._entries[self._lanes[lane][0][-1]][-1]

    def in_lane(self, lane: str) -> Iterator[tuple[str, Job]]:
        return ((lane, self._entries[entry[-1]][-1]) for entry in self._lanes[lane])

    def in_order(
        self, closed: set[str], lanes: Iterable[str] | None = None
    ) -> Iterator[tuple[str, Job]]:
        """Lanes and jobs, highest priority first. Adding a lane to `closed` skips its rest."""
        heads = [
            (self._lanes[lane][0], lane, 0) for lane in lanes or self._lanes if lane not in closed
        ]
        heapq.heapify(heads)
        while heads:
            entry, lane, position = heapq.heappop(heads)
            if lane not in closed:
                yield lane, self._entries[entry[-1]][-1]
            if lane not in closed and position + 1 < len(self._lanes[lane]):
                heapq.heappush(heads, (self._lanes[lane][position + 1], lane, position + 1))


class Running:
    """The jobs that hold resources and would give them up, by priority."""

    def __init__(self) -> None:
        #: Those of each user, and under None all of them.
        self._orders: dict[str | None, list[_Entry]] = {}
        #: In the same order.
        self._jobs: dict[str | None, list[Job]] = {}
        self._entries: dict[str, _Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def file(self, job: Job) -> None:
        self.discard(job)
        if job.spec.preemptible:
            entry = self._entries[job.id] = _entry(job)
            for whose in None, job.user:
                order = self._orders.setdefault(whose, [])
                order.insert(position := bisect_left(order, entry), entry)
                self._jobs.setdefault(whose, []).insert(position, job)

    def discard(self, job: Job) -> None:
        if entry := self._entries.pop(job.id, None):
            for whose in None, job.user:
                position = bisect_left(self._orders[whose], entry)
                del self._orders[whose][position], self._jobs[whose][position]

    def weakest_first(self, user: str | None = None) -> Iterator[Job]:
        return reversed(self._jobs.get(user, ()))

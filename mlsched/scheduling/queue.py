"""Queued jobs, in lanes of jobs that need the same things.

When the first job of a lane cannot start, neither can the rest. So a round costs what the number
of different requests makes it cost, however many jobs wait.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from sys import intern

from mlsched.model.arrays import ArrayRecord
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


def split_class(job_class: str) -> tuple[str, str]:
    """Its user and its demand."""
    user, _, demand = job_class.split(" ", 2)
    return user, demand


class Queue:
    def __init__(self, by_program: bool) -> None:
        #: Whether programs differ in what they need, as they do in cache.
        self._by_program = by_program
        self._job_classes: dict[str, list[_Entry]] = {}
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
        job.job_class = intern(f"{job.user} {job.spec.urgency} {demand}")
        if job.job_class not in self._job_classes:
            self.demands.setdefault(demand, set()).add(job.job_class)
            self.users.setdefault(job.user, set()).add(job.job_class)
            self.new[job.job_class] = None
        insort(self._job_classes.setdefault(job.job_class, []), entry := _entry(job))
        self._entries[job.id] = (job.job_class, entry, job)
        self._families.setdefault(job.family, {})[job.id] = None
        self.frugal += not _needs_idle_gpu(job)

    def remove(self, job: Job) -> None:
        job_class, entry, _ = self._entries.pop(job.id)
        entries = self._job_classes[job_class]
        del entries[bisect_left(entries, entry)]
        if not entries:
            del self._job_classes[job_class]
            self.new.pop(job_class, None)
            for index, key in zip((self.users, self.demands), split_class(job_class), strict=True):
                index[key].remove(job_class)
                if not index[key]:
                    del index[key]
        job.job_class = None
        del self._families[job.family][job.id]
        if not self._families[job.family]:
            del self._families[job.family]
        self.frugal -= not _needs_idle_gpu(job)

    def of_family(self, family: str) -> Collection[str]:
        """Their ids, in the order in which they joined the queue."""
        return self._families.get(family, ())

    def reorder(self, job: Job) -> None:
        """After a change of its priority."""
        job_class, old, _ = self._entries[job.id]
        entries = self._job_classes[job_class]
        del entries[bisect_left(entries, old)]
        insort(entries, entry := _entry(job))
        self._entries[job.id] = (job_class, entry, job)

    def refile(self, job: Job) -> None:
        """After a change to what chooses its lane."""
        if job.id in self._entries:
            self.remove(job)
            self.add(job)

    @property
    def job_classes(self) -> Collection[str]:
        return self._job_classes.keys()

    def first_entry(self, job_class: str) -> _Entry:
        """For sorting lanes by their first jobs."""
        return self._job_classes[job_class][0]

    def head(self, job_class: str) -> Job:
        return self._entries[self._job_classes[job_class][0][-1]][-1]

    def in_order(
        self, closed: set[str], job_classes: Iterable[str] | None = None
    ) -> Iterator[tuple[str, Job]]:
        """Lanes and jobs, highest priority first. Adding a lane to `closed` skips its rest."""
        heads = [
            (self._job_classes[job_class][0], job_class, 0)
            for job_class in job_classes or self._job_classes
            if job_class not in closed
        ]
        heapq.heapify(heads)
        while heads:
            entry, job_class, position = heapq.heappop(heads)
            if job_class not in closed:
                yield job_class, self._entries[entry[-1]][-1]
            if job_class not in closed and position + 1 < len(self._job_classes[job_class]):
                heapq.heappush(
                    heads, (self._job_classes[job_class][position + 1], job_class, position + 1)
                )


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


class LiveArray:
    def __init__(self, record: ArrayRecord) -> None:
        self.record = record
        self.unfinished: dict[str, Job] = {}
        #: Under a cap: the jobs that have a place, running or not, and those that wait for one.
        self._placed: set[str] = set()
        self._parked: dict[str, Job] = {}

    def is_parked(self, job: Job) -> bool:
        return job.id in self._parked

    def enter(self, job: Job) -> bool:
        """Give it a place, or else park it until there is one."""
        limit = job.spec.element and job.spec.element.limit
        if limit and not job.attempt and job.id not in self._placed and len(self._placed) >= limit:
            self._parked[job.id] = job
            return False
        self._placed.add(job.id)
        return True

    def leave(self, job: Job) -> Job | None:
        """Returns the job that is to enter in its place."""
        self._parked.pop(job.id, None)
        if job.id not in self._placed:
            return None
        self._placed.remove(job.id)
        return self._parked.pop(next(iter(self._parked))) if self._parked else None


class RankingSchedule:
    def __init__(self) -> None:
        self._due_at: dict[str, float] = {}
        # (time, order of asking, id). Entries that `_due_at` contradicts are left over.
        self._heap: list[tuple[float, int, str]] = []
        self._asked = 0

    def ask(self, job_id: str, at: float = -math.inf) -> None:
        """The earlier of two requests holds."""
        if at < self._due_at.get(job_id, math.inf):
            self._due_at[job_id] = at
            self._asked += 1
            heapq.heappush(self._heap, (at, self._asked, job_id))
            if len(self._heap) > 4 * len(self._due_at) + 100:
                self._heap = [e for e in self._heap if self._due_at.get(e[2]) == e[0]]
                heapq.heapify(self._heap)

    def drop(self, job_id: str) -> None:
        self._due_at.pop(job_id, None)

    def next_at(self) -> float:
        heap = self._heap
        while heap and self._due_at.get(heap[0][2]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def take(self, now: float, limit: float) -> list[str]:
        due: list[str] = []
        heap, due_at = self._heap, self._due_at
        while heap and heap[0][0] <= now and len(due) < limit:
            at, _, job_id = heapq.heappop(heap)
            if due_at.get(job_id) == at:
                due.append(job_id)
                del due_at[job_id]
        return due

"""The job queue, and the indexes of preemptible jobs, live arrays and priorities that fall due.

Queued jobs with the same owner, urgency and needs form a job class. When the first job of a class
cannot start, neither can the rest, so a pass grows with the number of classes and not of jobs.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from sys import intern

from mlsched.model.arrays import ArrayRecord
from mlsched.model.job import Job, State

_Entry = tuple[float, float, int, int, str]


def _entry(job: Job) -> _Entry:
    return (-job.priority.value, *job.serial, job.id)


def _needs_idle_gpu(job: Job) -> bool:
    return bool(job.spec.gpus) and not job.spec.gpu_mem_mib


def demand_of(job: Job) -> str:
    """A key for everything that decides whether the job fits, apart from its owner."""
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
        spec.node_needs,
        job.state is State.SUSPENDED and job.id,
    )


@lru_cache(4096)
def _spelled(*parts: object) -> str:
    return " ".join(str(part or "-") for part in parts)


def split_class(job_class: str) -> tuple[str, str]:
    """The user and the demand of a job class."""
    user, _, demand = job_class.split(" ", 2)
    return user, demand


class Queue:
    def __init__(self, by_program: bool) -> None:
        #: Whether each program gets its own classes, as programs differ in their need for cache.
        self._by_program = by_program
        self._job_classes: dict[str, list[_Entry]] = {}
        self._entries: dict[str, tuple[str, _Entry, Job]] = {}
        #: How many jobs each user has in the queue.
        self.lengths = Counter[str]()
        #: The job classes of each user who has queued jobs.
        self.users: dict[str, set[str]] = {}
        #: The job classes of each demand.
        self.demands: dict[str, set[str]] = {}
        #: The job classes that no pass has examined yet.
        self.new: dict[str, None] = {}
        #: How many of the jobs could start although no GPU is idle.
        self.needing_no_idle_gpu = 0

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
        self.lengths[job.user] += 1
        self.needing_no_idle_gpu += not _needs_idle_gpu(job)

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
        self.lengths[job.user] -= 1
        self.needing_no_idle_gpu -= not _needs_idle_gpu(job)

    def reorder(self, job: Job) -> None:
        """Move the job within its class after its priority has changed."""
        job_class, old, _ = self._entries[job.id]
        entries = self._job_classes[job_class]
        del entries[bisect_left(entries, old)]
        insort(entries, entry := _entry(job))
        self._entries[job.id] = (job_class, entry, job)

    def refile(self, job: Job) -> None:
        """Move the job to the right class after its urgency or demand has changed."""
        if job.id in self._entries:
            self.remove(job)
            self.add(job)

    @property
    def job_classes(self) -> Collection[str]:
        return self._job_classes.keys()

    def first_entry(self, job_class: str) -> _Entry:
        """The sort key of the class's first job."""
        return self._job_classes[job_class][0]

    def head(self, job_class: str) -> Job:
        return self._entries[self._job_classes[job_class][0][-1]][-1]

    def in_order(
        self, closed: set[str], job_classes: Iterable[str] | None = None
    ) -> Iterator[tuple[str, Job]]:
        """Yield (class, job), highest priority first. Add a class to `closed` to skip its rest."""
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
    """The preemptible jobs that hold resources, sorted by priority."""

    def __init__(self) -> None:
        #: The sort keys of each user's jobs, and under None those of all jobs.
        self._orders: dict[str | None, list[_Entry]] = {}
        #: The jobs themselves, in the same order.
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
        """Give the job a place under the array's limit, or park it and return False."""
        limit = job.spec.element and job.spec.element.limit
        if limit and not job.attempt and job.id not in self._placed and len(self._placed) >= limit:
            self._parked[job.id] = job
            return False
        self._placed.add(job.id)
        return True

    def leave(self, job: Job) -> Job | None:
        """Remove the job, and return the parked job that should take its place."""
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
        """Schedule the job's priority for an update. Of two requests, the earlier time wins."""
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

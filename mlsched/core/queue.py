"""Queued jobs, in lanes of jobs that need the same things.

When the first job of a lane cannot start, neither can the rest. So a round costs what the number
of different requests makes it cost, however many jobs wait.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator

from mlsched.model.job import Job

_Entry = tuple[float, float, int, str]


def lane_of(job: Job) -> str:
    spec = job.spec
    return " ".join(
        str(part or "-")
        for part in (
            job.user,
            spec.cpus,
            spec.gpus,
            spec.gpu_mem_mib,
            spec.mem_mib,
            spec.urgency,
            spec.preemptible and "preemptible",
            spec.time_seconds and "limited",
            job.storage,
            sorted(spec.require.items()),
        )
    )


class Queue:
    def __init__(self) -> None:
        self._lanes: dict[str, list[_Entry]] = {}
        self._entries: dict[str, tuple[str, _Entry, Job]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._entries

    def add(self, job: Job) -> None:
        job.lane = lane_of(job)
        entry = (-job.priority.value, job.submitted_at, job.number, job.id)
        insort(self._lanes.setdefault(job.lane, []), entry)
        self._entries[job.id] = (job.lane, entry, job)

    def remove(self, job: Job) -> None:
        lane, entry, _ = self._entries.pop(job.id)
        entries = self._lanes[lane]
        del entries[bisect_left(entries, entry)]
        if not entries:
            del self._lanes[lane]
        job.lane = None

    def refile(self, job: Job) -> None:
        """After a change to what orders a job or chooses its lane."""
        if job.id in self._entries:
            self.remove(job)
            self.add(job)

    def in_order(self, closed: set[str]) -> Iterator[tuple[str, Job]]:
        """Lanes and jobs, highest priority first. Adding a lane to `closed` skips its rest."""
        heads = [(entries[0], lane, 0) for lane, entries in self._lanes.items()]
        heapq.heapify(heads)
        while heads:
            entry, lane, position = heapq.heappop(heads)
            yield lane, self._entries[entry[-1]][-1]
            if lane not in closed and position + 1 < len(self._lanes[lane]):
                heapq.heappush(heads, (self._lanes[lane][position + 1], lane, position + 1))

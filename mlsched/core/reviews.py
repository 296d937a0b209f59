"""Which jobs are due to be ranked afresh. A job costs nothing while its priority stands."""

import heapq
import math


class Reviews:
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

"""Which replica gets a request, and how many replicas the load needs. It reads no clock."""

import math
from collections import deque
from dataclasses import dataclass

from mlsched.serving.servers.forwarding import Upstream
from mlsched.serving.servers.settings import Demand, Server

#: The load is the mean number of open requests over this time.
WINDOW_SECONDS = 3.0
_RETIRED_KEPT = 32


@dataclass(eq=False)
class Member:
    job: str
    upstream: Upstream
    #: Its open requests.
    busy: int = 0
    is_leaving: bool = False
    #: After a failure, it gets no request before this time.
    rests_until: float = 0.0


class Balancer:
    def __init__(self, server: Server, cool_down_seconds: float, last: Demand) -> None:
        self._server, self._cool_down_seconds = server, cool_down_seconds
        self.members: list[Member] = []
        #: The requests that wait for a replica, or have one; and the most since the last review.
        self.open = self._peak = 0
        self.demand, self._wanted, self._is_starting = last, last.replicas, last.replicas > 0
        self._loads: deque[tuple[float, int]] = deque()
        #: When each number of replicas was last needed.
        self._needed_at: dict[int, float] = {}

    def count(self, requests: int) -> None:
        self.open += requests
        self._peak = max(self._peak, self.open)

    def choose(self, now: float) -> Member | None:
        """The least busy. Among equals the oldest, so that the others can leave."""
        usable = (m for m in self.members if not m.is_leaving and m.rests_until <= now)
        return min(usable, key=lambda member: member.busy, default=None)

    def _needed(self, now: float) -> int:
        self._loads.append((now, self.open))
        while self._loads[0][0] < now - WINDOW_SECONDS:
            self._loads.popleft()
        load = sum(requests for _, requests in self._loads) / len(self._loads)
        was_used, self._peak = self._peak > 0, self.open
        return max(math.ceil(load / self._server.concurrency), was_used, self._server.least)

    def review(self, now: float) -> Demand:
        """Scale up at once, and down to the most that was needed during the cool-down."""
        last = self.demand
        self._needed_at[min(self._needed(now), self._server.most)] = now
        if self._is_starting:  # the time that the first replica takes does not count as idle
            self._needed_at[self._wanted] = now
        since = now - self._cool_down_seconds
        wanted = self._wanted = max(n for n, at in self._needed_at.items() if at >= since)
        self._is_starting = not self.members and (self._is_starting or self.open > 0)
        by_claim = sorted(self.members, key=lambda member: (member.is_leaving, -member.busy))
        for place, member in enumerate(by_claim):
            member.is_leaving = place >= wanted
        done = [member for member in self.members if member.is_leaving and not member.busy]
        self.members = [member for member in self.members if member not in done]
        retired = (*last.retired, *(member.job for member in done))[-_RETIRED_KEPT - len(done) :]
        ready = sum(not member.is_leaving for member in self.members)
        self.demand = Demand(wanted, ready, last.has_answered or ready > 0, retired)
        return self.demand

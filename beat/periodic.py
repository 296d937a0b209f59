"""The periodic tasks. Celery beat requests them, and the event loop runs them in small steps."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from mlsched.scheduling.cluster import Cluster
from mlsched.store.leader import LeaderStore

#: The work that Celery beat asks for, and how often.
PERIODS = {"update_priorities": 1.0, "schedule": 1.0}
#: The scheduler's own timer checks the nodes. After a longer gap it must itself have stalled.
CHECK_SECONDS, _STALLED_SECONDS = 2.0, 6.0
_STARVED_SECONDS = 0.05
#: The longest that a step keeps reports waiting. Any other event ends the step at once.
_LONGEST_STEP_SECONDS = 0.02
_RANKED_IN_A_STEP, _RANKING_STEPS = 20, 45


class PeriodicWork:
    def __init__(
        self, store: LeaderStore, now: Callable[[], float], has_events: Callable[[], bool]
    ) -> None:
        self._store, self._now, self._has_events = store, now, has_events
        #: Becomes readable when a periodic task has been requested.
        self.wake_up = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._stepped_at = 0.0
        self._asked: set[str] = set()
        self._checked_at = 0.0
        self._under_way: dict[str, Iterator[None]] = {}
        #: The total time of each task's steps in its latest complete run.
        self.seconds: dict[str, float] = {}
        self._seconds_so_far: dict[str, float] = {}

    def ask(self, name: str) -> None:
        """Request a periodic task. Any thread may call this."""
        self._asked.add(name)
        os.eventfd_write(self.wake_up, 1)

    def start_over(self) -> None:
        self._under_way.clear()
        self._checked_at = self._now()

    def check_nodes_if_due(self) -> None:
        if not 0 <= self._now() - self._checked_at < CHECK_SECONDS:
            self.ask("check_nodes")

    @property
    def is_pending(self) -> bool:
        return bool(self._under_way or self._asked)

    @property
    def is_starved(self) -> bool:
        return time.monotonic() - self._stepped_at > _STARVED_SECONDS

    def step(self, cluster: Cluster, commit: Callable[[], None]) -> None:
        """Run one step of the next periodic task, if any is pending."""
        self._stepped_at = time.monotonic()
        with suppress(BlockingIOError):
            os.eventfd_read(self.wake_up)
        for name in list(self._asked):
            if name not in self._under_way:
                self._asked.discard(name)
                self._under_way[name] = getattr(self, f"_{name}")(cluster)
                self._seconds_so_far[name] = 0.0
        if not self._under_way:
            return
        name, began = next(iter(self._under_way)), time.perf_counter()
        steps = self._under_way.pop(name)
        goes_on = next(steps, False) is None
        if not (goes_on and self._has_events()):  # else the events' commit includes this
            commit()
        self._seconds_so_far[name] += time.perf_counter() - began
        if goes_on:
            self._under_way[name] = steps
        else:
            self.seconds[name] = self._seconds_so_far[name]

    def _update_priorities(self, cluster: Cluster) -> Iterator[None]:
        for _ in range(0, len(cluster.state.reranked), _RANKED_IN_A_STEP):
            cluster.state.touch_reranked(_RANKED_IN_A_STEP)  # priorities not yet stored
            yield
        cluster.refresh_running()
        for _ in range(_RANKING_STEPS):
            if cluster.rank_due(self._now(), _RANKED_IN_A_STEP) < _RANKED_IN_A_STEP:
                return
            yield

    def _schedule(self, cluster: Cluster) -> Iterator[None]:
        return self._examine(cluster, cluster.begin_round(self._now()))

    def _explain(self, cluster: Cluster) -> Iterator[None]:
        """Examine new job classes at once, without waiting for the next round."""
        return self._examine(cluster, list(cluster.state.queue.new))

    def _examine(self, cluster: Cluster, job_classes: list[str]) -> Iterator[None]:
        left = deque(job_classes)

        def until_interrupted() -> Iterator[str]:
            give_way_at = time.monotonic() + _LONGEST_STEP_SECONDS
            while left:
                yield left.popleft()
                if self._has_events() or time.monotonic() > give_way_at:
                    return

        while True:
            count = len(left)
            cluster.schedule(self._now(), cluster.budget(until_interrupted()))
            if len(left) in (0, count):
                break  # done; or the pass was unlimited, or the cluster is paused
            yield
        while cluster.state.changes.waits:
            yield

    def _check_nodes(self, cluster: Cluster) -> Iterator[None]:
        now = self._now()
        since, self._checked_at = now - self._checked_at, now
        if not 0 <= since < _STALLED_SECONDS:
            cluster.watching_since = now  # this process, Redis or its clock has stalled
        cluster.check_nodes(now)
        yield
        while self._store.tidy(cluster.state.settings):
            yield

"""The cluster cache: one reading of the public records, shared briefly by all requests."""

import threading
import time
from collections import defaultdict
from collections.abc import Container
from functools import cached_property

from mlsched.api.session import Session
from mlsched.api.views import by_interest
from mlsched.model import ids
from mlsched.model.job import Job
from mlsched.model.overview import Overview

FINISHED_JOBS = 20_000
_FRESH_SECONDS = 1.0
#: A long queue is read less often, so that reading takes at most this share of the time.
_BUSY_SHARE = 0.2


class CachedCluster:
    def __init__(self, cluster: Overview, jobs: list[Job], cancels: Container[str] = ()) -> None:
        self.cluster, self._cancels = cluster, cancels
        self.jobs = by_interest(jobs)
        self.unfinished = [job for job in self.jobs if not job.state.finished]

    def is_cancelling(self, job: Job) -> bool:
        """Whether a cancel is stored that has yet to take effect."""
        is_asked = job.id in self._cancels or ids.array_of(job.id) in self._cancels
        return is_asked and (job.finished_at is None or job.spec.expands is not None)

    @cached_property
    def arrays(self) -> dict[str, list[Job]]:
        """The jobs of each array, with running arrays first."""
        found = defaultdict(list)
        for job in self.jobs:
            if job.spec.element:
                found[ids.array_of(job.id)].append(job)
        return found


class ClusterCache:
    def __init__(self, session: Session) -> None:
        self._session, self._lock = session, threading.Lock()
        self._latest: CachedCluster | None = None
        self._stale_at = 0.0

    def expire(self) -> None:
        with self._lock:
            self._stale_at = 0.0

    def cached(self) -> CachedCluster:
        with self._lock:
            if self._latest is None or time.monotonic() >= self._stale_at:
                began, earlier, self._latest = time.monotonic(), self._latest, None
                self._latest = self._take(earlier.jobs if earlier else [])
                took = time.monotonic() - began
                self._stale_at = began + max(_FRESH_SECONDS, took / _BUSY_SHARE)
            return self._latest

    def _take(self, earlier: list[Job]) -> CachedCluster:
        session = self._session
        known = {job.id: job for job in earlier if job.finished_at is not None}
        jobs = session.jobs(True, FINISHED_JOBS, known)
        cancels = session.cancels({job.user for job in jobs if job.finished_at is None})
        return CachedCluster(session.overview(), jobs, cancels)

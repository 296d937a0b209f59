"""The live driver of the core: read events, decide, commit, nudge the nodes."""

import threading
import time
from collections.abc import Callable

import structlog

from mlsched.core.cluster import Cluster
from mlsched.core.state import Changes
from mlsched.errors import Unreachable
from mlsched.model import events
from mlsched.model.job import State
from mlsched.model.settings import Settings
from mlsched.policies import make_policy
from mlsched.store.inbox import Batch, Inbox
from mlsched.store.leader import LeaderStore, NotLeader

from .nudges import Nudges

log = structlog.get_logger()

_RENEW_SECONDS = 1.0
_POLICY_ERROR_SHOWN_SECONDS = 600


class Scheduler:
    """One lock covers the core and its commit. After a failed commit the core is loaded again."""

    def __init__(self, store: LeaderStore, settings: Settings, nudges: Nudges) -> None:
        self._store = store
        self._settings = settings
        self._nudges = nudges
        self._lock = threading.Lock()
        self._cluster: Cluster | None = None
        self._clock_offset = 0.0
        self._renewed_at = 0.0
        self._shown_error: str | None = None
        self._logged_states: dict[str, State] = {}

    def run_events(self) -> None:
        """Handle events as they come. Returns if another scheduler takes over."""
        while True:
            try:
                self._serve(self._load())
            except Unreachable as error:
                log.warning("Redis is away", error=str(error))
                time.sleep(0.5)
            except NotLeader:
                log.warning("another scheduler has taken over")
                return

    def schedule(self) -> None:
        self._periodic(Cluster.schedule)

    def update_priorities(self) -> None:
        self._periodic(Cluster.update_priorities)

    def check_nodes(self) -> None:
        def check(cluster: Cluster, now: float) -> None:
            cluster.check_nodes(now)
            self._store.tidy(self._settings.history_jobs)

        self._periodic(check)

    def resign(self) -> None:
        self._lock.acquire()  # for good: nothing is decided after this
        try:
            self._store.release()
        except NotLeader:
            return

    def _now(self) -> float:
        """Redis's clock, the only one that the cluster trusts."""
        return time.monotonic() + self._clock_offset

    def _renew(self) -> None:
        self._store.renew()
        self._clock_offset = self._store.now() - time.monotonic()
        self._renewed_at = time.monotonic()

    def _load(self) -> Cluster:
        with self._lock:
            self._cluster = self._shown_error = None
            self._renew()
            records = self._store.load(self._settings)
            policy = make_policy(self._settings.policy)
            self._cluster = Cluster(self._settings, policy, records, self._now())
            self._logged_states = {job.id: job.state for job in records.jobs}
            log.info("scheduling", policy=self._settings.policy, unfinished_jobs=len(records.jobs))
            return self._cluster

    def _serve(self, cluster: Cluster) -> None:
        inbox = Inbox(self._store.connection)
        while True:
            batch = inbox.read(wait_ms=1000)
            with self._lock:
                if self._cluster is not cluster:
                    return
                if batch.positions:
                    self._step(cluster, Cluster.schedule, batch)
                if time.monotonic() - self._renewed_at > _RENEW_SECONDS:
                    self._renew()

    def _periodic(self, work: Callable[[Cluster, float], None]) -> None:
        with self._lock:
            if self._cluster is not None:
                try:
                    self._step(self._cluster, work, Batch())
                except (Unreachable, NotLeader):
                    return  # the event loop meets the same, and deals with it

    def _step(self, cluster: Cluster, work: Callable[[Cluster, float], None], batch: Batch) -> None:
        self._cluster = None  # until the commit is through, memory is ahead of the store
        for envelope in batch.envelopes:
            try:
                cluster.handle(envelope)
            except Exception as error:
                batch.set_aside.append(
                    f"{type(envelope.event).__name__} of {envelope.sender}: {error!r}"[:500]
                )
        only_reports = batch.envelopes and all(
            isinstance(envelope.event, events.Reported) for envelope in batch.envelopes
        )
        if not only_reports:
            work(cluster, self._now())
        changes = cluster.state.take_changes()
        self._store.commit(changes, batch)
        self._cluster = cluster
        self._nudges.send(changes, batch, cluster.state.ledgers.keys())
        self._announce(cluster, changes, batch)

    def _announce(self, cluster: Cluster, changes: Changes, batch: Batch) -> None:
        for problem in batch.set_aside:
            log.warning("event set aside", problem=problem)
        for job in changes.jobs.values():
            if self._logged_states.get(job.id) is not job.state:
                reason = job.reason or (job.attempt.stop if job.attempt else None)
                log.info(
                    f"job {job.state}", job=job.id, **({"reason": str(reason)} if reason else {})
                )
                self._logged_states[job.id] = job.state
            if job.state.finished:
                del self._logged_states[job.id]
        at, error = cluster.policy_error or (0.0, None)
        error = error if self._now() - at < _POLICY_ERROR_SHOWN_SECONDS else None
        if error != self._shown_error:
            if error:
                log.error("the policy failed; using a plain order", error=error)
            self._store.show_policy_error(error)
            self._shown_error = error

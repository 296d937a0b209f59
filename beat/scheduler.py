"""The live driver of the core: read events, decide, commit, nudge the nodes."""

import math
import threading
import time
from contextlib import suppress

import structlog
from msgspec.structs import replace

from mlsched.core.cluster import Cluster
from mlsched.core.lifecycle import array_state
from mlsched.core.state import Changes
from mlsched.daemon.process import machine_id
from mlsched.errors import BadInput, NotAllowed, Unreachable
from mlsched.model import events, ids
from mlsched.model.job import State
from mlsched.model.settings import Settings
from mlsched.model.spec import JobSpec
from mlsched.policies import POLICIES
from mlsched.store import learning, members, records
from mlsched.store.connection import Refused
from mlsched.store.inbox import Batch, Inbox
from mlsched.store.leader import LeaderStore, NotLeader
from mlsched.weights import choose, kind_of, make_policy

from .nudges import Nudges

log = structlog.get_logger()

#: The periodic work, by its method of `Cluster`, and how often beat asks for it.
PERIODS = {"update_priorities": 1.0, "schedule": 1.0, "check_nodes": 2.0}
_LATE_SECONDS = 2.0
_RENEW_SECONDS = 1.0
_POLICY_ERROR_SHOWN_SECONDS = 600


class Scheduler:
    """One lock covers the core and its commit.

    `_cluster` is None whenever memory may be ahead of the store. If a step fails it stays so, and
    the event loop loads everything again.
    """

    def __init__(self, store: LeaderStore, settings: Settings, nudges: Nudges) -> None:
        self._store = store
        self._settings = settings
        self._nudges = nudges
        self._lock = threading.Lock()
        self._cluster: Cluster | None = None
        self._clock_offset = 0.0
        self._renewed_at = 0.0
        self._ticked_at: dict[str, float] = {}
        self._shown_error: str | None = None
        self._logged_states: dict[str, State] = {}
        #: Set when a commit has entered a webhook.
        self.webhooks_due = threading.Event()

    def run_events(self) -> None:
        """Handle events as they come. Returns if another scheduler takes over."""
        while True:
            try:
                self._serve()
            except Unreachable as error:
                log.warning("Redis is away", error=str(error))
                time.sleep(0.5)
            except NotLeader:
                log.warning("another scheduler has taken over")
                return

    def tick(self, name: str) -> None:
        """Do one kind of periodic work."""
        with self._lock, suppress(Unreachable, NotLeader):  # the event loop meets those too
            self._tick(name)

    def plan_jobs(self) -> dict[str, JobSpec] | None:
        """The gateways and devices of deployed plans, with their whole specs, if that is known."""
        with self._lock:
            if self._cluster is None:
                return None
            specs = {job.id: job.spec for job in self._cluster.state.services.values()}
        return {
            i: s
            for i, s in specs.items()
            if s.service and (s.service.deployment or s.service.hosting)
        }

    def resign(self) -> None:
        self._lock.acquire()  # for good: nothing is decided after this
        with suppress(NotLeader):
            self._store.release()

    def _now(self) -> float:
        """Redis's clock, the only one that the cluster trusts."""
        return time.monotonic() + self._clock_offset

    def _read_clock(self) -> None:
        self._clock_offset = self._store.now() - time.monotonic()
        self._renewed_at = time.monotonic()

    def _load(self) -> Cluster:
        self._cluster = self._shown_error = None
        settings = self._store.settings_in_force(self._settings, POLICIES)
        try:
            weights = learning.chosen_weights(self._store.connection)
            policy, problem = choose(settings.policy, weights, "the stored model"), None
        except BadInput as error:
            name = "auto" if kind_of(self._settings.policy) else self._settings.policy
            settings, policy = replace(settings, policy=name), make_policy(name)
            problem = f"{name} is running, because {error}"
        stored = self._store.load(settings, machine_id(), policy.model)
        try:
            members.reapply(self._store.connection)
        except (NotAllowed, Refused) as error:
            log.error("cannot apply the users' credentials", error=str(error))
        self._read_clock()
        self._logged_states = {job.id: job.state for job in stored.jobs}
        self._ticked_at = dict.fromkeys(PERIODS, self._now())
        log.info("scheduling", policy=settings.policy, unfinished_jobs=len(stored.jobs))
        self._cluster = Cluster(settings, policy, stored, self._now())
        self._cluster.policy_error = (math.inf, problem) if problem else None
        self._cluster.state.look_up = self._state_of
        return self._cluster

    def _state_of(self, job_id: str) -> State | None:
        with suppress(ValueError):
            if ids.parse_job_id(job_id, "-") != job_id:
                return None
            if job := records.read_job(self._store.connection, job_id):
                return job.state
            array = records.array_records(self._store.connection, [job_id]).get(job_id)
            return array_state(array) if array else None
        return None

    def _serve(self) -> None:
        inbox = Inbox(self._store.connection)
        with self._lock:
            cluster = self._load()
        while True:
            batch = inbox.read(wait_ms=1000)
            with self._lock:
                if self._cluster is not cluster:
                    return
                if batch.positions:
                    cluster = self._handle(cluster, batch)
                if time.monotonic() - self._renewed_at > _RENEW_SECONDS:
                    self._store.renew()
                    self._read_clock()
                    # Celery may still be reconnecting. The cluster must not wait for it.
                    for name, period in PERIODS.items():
                        if self._now() - self._ticked_at[name] > period + _LATE_SECONDS:
                            self._tick(name)

    def _tick(self, name: str) -> None:
        if (cluster := self._cluster) is None:
            return
        self._cluster = None
        now = self._now()
        since, self._ticked_at[name] = now - self._ticked_at[name], now
        if name == "check_nodes":
            if not 0 <= since < PERIODS[name] + 2 * _LATE_SECONDS:
                cluster.watching_since = now  # this process, Redis or its clock has stalled
            self._store.tidy(self._settings)
        getattr(cluster, name)(now)
        self._commit(cluster, Batch())

    def _handle(self, cluster: Cluster, batch: Batch) -> Cluster:
        self._cluster = None
        while spoiler := self._apply(cluster, batch):
            # It may have left half of its work behind, so all is read again and redone without it.
            batch.envelopes.remove(spoiler)
            cluster = self._load()
            self._cluster = None
        if not batch.envelopes or not all(
            isinstance(e.event, events.Reported) for e in batch.envelopes
        ):
            cluster.schedule(self._now())
        self._commit(cluster, batch)
        return cluster

    def _apply(self, cluster: Cluster, batch: Batch) -> events.Envelope | None:
        """Returns the first event that raises, if any does."""
        for envelope in batch.envelopes:
            try:
                if isinstance(envelope.event, events.EnrolRequested):
                    members.enrol(self._store.connection, envelope.event)
                elif isinstance(envelope.event, events.PolicyChosen):
                    self._choose_policy(cluster, envelope.event)
                else:
                    # A sender may choose its entry's id, and with it a time that has not come.
                    cluster.handle(envelope._replace(at=min(envelope.at, self._now() + 1)))
            except Exception as error:
                if isinstance(error, Unreachable) and not isinstance(error, Refused):
                    raise
                batch.set_aside.append(
                    f"{type(envelope.event).__name__} of {envelope.sender}: {error!r}"[:500]
                )
                return envelope
        return None

    def _choose_policy(self, cluster: Cluster, chosen: events.PolicyChosen) -> None:
        choices = learning.policy_choices(self._store.connection)
        if chosen.after_choices in (None, choices + bool(cluster.state.changes.settings)):
            policy = choose(chosen.name, chosen.weights, "the model")
            cluster.use(chosen.name, policy, self._now(), chosen.weights)

    def _commit(self, cluster: Cluster, batch: Batch) -> None:
        changes = cluster.state.take_changes()
        self._store.commit(changes, batch)
        self._cluster = cluster
        self._nudges.send(changes, batch, cluster.state.ledgers.keys())
        if changes.announcements:
            self.webhooks_due.set()
        self._announce(cluster, changes, batch)

    def _announce(self, cluster: Cluster, changes: Changes, batch: Batch) -> None:
        for problem in batch.set_aside:
            log.warning("event set aside", problem=problem)
        if changes.settings:
            log.info("the policy has changed", policy=changes.settings.policy)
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
                log.error("the policy failed", error=error)
            self._store.show_policy_error(error)
            self._shown_error = error

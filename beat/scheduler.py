"""The live driver of the core: read events, decide, commit, nudge the nodes."""

import math
import threading
import time
from contextlib import closing, suppress
from functools import partial

import structlog
from msgspec.structs import replace

from mlsched.core.cluster import Cluster
from mlsched.core.lifecycle import array_state
from mlsched.core.state import Changes
from mlsched.daemon.process import machine_id
from mlsched.errors import BadInput, NotAllowed, Unreachable
from mlsched.model import events, ids
from mlsched.model.effort import Effort
from mlsched.model.job import State
from mlsched.model.pace import pace_for
from mlsched.model.settings import Settings
from mlsched.model.spec import JobSpec
from mlsched.policies import POLICIES
from mlsched.store import learning, members, records
from mlsched.store.connection import Refused
from mlsched.store.inbox import Batch, Inbox
from mlsched.store.leader import LeaderStore, NotLeader
from mlsched.weights import choose, kind_of, make_policy

from .chores import Chores
from .garbage import Garbage
from .nudges import nudges

log = structlog.get_logger()

_RENEW_SECONDS = 1.0
_STALLED_SECONDS = 5.0
_WAITS_IN_A_COMMIT, _RERANKED_IN_A_COMMIT = 100, 10
_POLICY_ERROR_SHOWN_SECONDS = 600


class Scheduler:
    """Only the event loop touches the core. If a step fails, memory may be ahead of the store, and
    the loop loads everything again."""

    def __init__(self, store: LeaderStore, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._deciding = threading.Lock()
        self._chores = Chores(store, self._now, lambda: self._inbox.has_events())
        self._garbage = Garbage()
        self._effort = Effort()
        self._clock_offset = 0.0
        self._renewed_at = 0.0
        self._shown_error: str | None = None
        self._logged_states: dict[str, State] = {}
        #: As of the last commit, for other threads. None while they are not known.
        self._services: dict[str, JobSpec] | None = None
        self.has_jobs = False
        #: Set when a commit has entered a webhook.
        self.webhooks_due = threading.Event()

    def run_events(self) -> None:
        """Handle events as they come. Returns if another scheduler takes over."""
        while True:
            try:
                self._inbox: Inbox = Inbox(self._store.connection)
                with closing(self._inbox):
                    self._serve(self._inbox)
            except Unreachable as error:
                self._services = None
                log.warning("Redis is away", error=str(error))
                time.sleep(0.5)
                self._garbage.collect()
            except NotLeader:
                log.warning("another scheduler has taken over")
                return

    def tick(self, name: str) -> bool:
        """Ask for a chore. Returns whether the event loop is turning."""
        self._chores.ask(name)
        return time.monotonic() - self._renewed_at < _STALLED_SECONDS

    @property
    def has_services(self) -> bool:
        return bool(self._services)

    def plan_jobs(self) -> dict[str, JobSpec] | None:
        """The gateways and devices of deployed plans, with their whole specs, if that is known."""
        if (specs := self._services) is None:
            return None
        return {
            i: s
            for i, s in specs.items()
            if s.service and (s.service.deployment or s.service.hosting)
        }

    def resign(self) -> None:
        self._deciding.acquire()  # for good: nothing is decided after this
        with suppress(NotLeader):
            self._store.release()

    def _now(self) -> float:
        """Redis's clock, the only one that the cluster trusts."""
        return time.monotonic() + self._clock_offset

    def _read_clock(self) -> None:
        self._clock_offset = self._store.now() - time.monotonic()
        self._renewed_at = time.monotonic()

    def _load(self) -> Cluster:
        self._services = self._shown_error = None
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
        self._chores.start_over()
        log.info("scheduling", policy=settings.policy, unfinished_jobs=len(stored.jobs))
        cluster = Cluster(settings, policy, stored, self._now())
        cluster.policy_error = (math.inf, problem) if problem else None
        cluster.state.look_up = self._state_of
        self._garbage.keep_all()
        return cluster

    def _state_of(self, job_id: str) -> State | None:
        with suppress(ValueError):
            if ids.parse_job_id(job_id, "-") != job_id:
                return None
            if job := records.read_job(self._store.connection, job_id):
                return job.state
            array = records.array_records(self._store.connection, [job_id]).get(job_id)
            return array_state(array) if array else None
        return None

    def _serve(self, inbox: Inbox) -> None:
        with self._deciding:
            cluster = self._load()
        while True:
            renew_in = self._renewed_at + _RENEW_SECONDS - time.monotonic()
            is_busy = self._chores.are_pending or cluster.is_cut_short
            inbox.wait(0 if is_busy else renew_in, self._chores.alarm)
            with self._deciding:
                began = time.perf_counter()
                if (batch := inbox.read()).positions or cluster.is_cut_short:
                    cluster = self._handle(cluster, batch)
                    if not batch.is_calm:
                        self._effort.note_decision(time.perf_counter() - began)
                # Events go first, and even a flood of them leaves chores a turn now and then.
                if not inbox.has_events() or self._chores.are_starved:
                    self._chores.step(cluster, partial(self._commit, cluster, Batch()))
                    self._garbage.collect()
                if time.monotonic() - self._renewed_at >= _RENEW_SECONDS:
                    self._renew(cluster)

    def _renew(self, cluster: Cluster) -> None:
        effort, seconds, state = self._effort, self._chores.seconds, cluster.state
        effort.round_seconds = seconds.get("schedule", 0.0) + seconds.get("update_priorities", 0.0)
        effort.running = len(state.active)
        pace = pace_for(effort.running, len(state.ledgers), self._settings.node_timeout_seconds)
        self._store.renew({"effort": effort, "pace": pace})
        self._read_clock()
        self._chores.ask_for_late_ones(self.has_jobs)

    def _handle(self, cluster: Cluster, batch: Batch) -> Cluster:
        while spoiler := self._apply(cluster, batch):
            # It may have left half of its work behind, so all is read again and redone without it.
            batch.envelopes.remove(spoiler)
            cluster = self._load()
        if cluster.is_cut_short or not batch.is_calm:
            cluster.react(self._now())
            if cluster.state.queue.new:
                self._chores.ask("explain")
        else:
            cluster.state.touch_reranked(_RERANKED_IN_A_COMMIT)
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
        changes = cluster.state.take_changes(_WAITS_IN_A_COMMIT)
        self._store.commit(changes, batch, nudges(changes, batch, cluster.state))
        self._services = {job.id: job.spec for job in cluster.state.services.values()}
        self.has_jobs = bool(cluster.state.jobs)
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

"""The scheduler's event loop: read events, decide, commit, and notify the nodes."""

import math
import threading
import time
from contextlib import closing, suppress
from functools import partial

import structlog
from msgspec.structs import replace

from mlsched.daemon.celery_app import Outbox
from mlsched.daemon.process import machine_id
from mlsched.errors import BadInput, NotAllowed, Refused, Unreachable
from mlsched.model import events, ids
from mlsched.model.job import State
from mlsched.model.settings import Settings
from mlsched.model.spec import JobSpec
from mlsched.model.stats import SchedulerStats, intervals_for
from mlsched.registry import POLICIES
from mlsched.scheduling.cluster import Cluster
from mlsched.scheduling.lifecycle.transitions import array_state
from mlsched.scheduling.lifecycle.user_requests import known_state
from mlsched.scheduling.policies.base import make_policy
from mlsched.scheduling.state import Changes
from mlsched.store import members, records
from mlsched.store.inbox import Batch, Inbox
from mlsched.store.leader import LeaderStore, NotLeader

from .garbage import Garbage
from .node_messages import forward_requests, send_assignments
from .periodic import PeriodicWork
from .relayed import Request, TaskRequests
from .requeues import with_finished

log = structlog.get_logger()

_RENEW_SECONDS = 1.0
_STALLED_SECONDS = 5.0
_WAITS_IN_A_COMMIT, _RERANKED_IN_A_COMMIT = 100, 10
_POLICY_ERROR_SHOWN_SECONDS = 600


class Scheduler:
    """Only the event loop touches the cluster's state. If a step fails, memory may be ahead of the
    store, so the loop loads everything again."""

    def __init__(self, store: LeaderStore, settings: Settings, outbox: Outbox) -> None:
        self._store, self._outbox = store, outbox
        self._settings = settings
        self._deciding = threading.Lock()
        self._periodic = PeriodicWork(store, self._now, lambda: self._inbox.has_events())
        self._garbage, self._task_requests = Garbage(), TaskRequests(store.connection)
        self._stats = SchedulerStats()
        self._clock_offset = 0.0
        self._renewed_at = 0.0
        self._shown_error: str | None = None
        self._logged_states: dict[str, State] = {}
        #: As of the last commit, for other threads. None while they are not known.
        self._persistent: dict[str, JobSpec] | None = None
        self.has_jobs = False
        #: Set when a commit has queued a webhook.
        self.webhooks_due = threading.Event()

    def run_events(self) -> None:
        """Handle events as they come. Returns if another scheduler takes over."""
        while True:
            try:
                self.start()
                with closing(self._inbox):
                    while True:
                        self._wait()
                        self.step()
            except Unreachable as error:
                self._persistent = None
                log.warning("Redis is away", error=str(error))
                time.sleep(0.5)
                self._garbage.collect()
            except NotLeader:
                log.warning("another scheduler has taken over")
                return

    def start(self) -> None:
        """Read the cluster's state from the store."""
        with self._deciding:
            self._cluster = self._load()
            self._inbox: Inbox = Inbox(self._store.connection)

    @property
    def is_busy(self) -> bool:
        return self._periodic.is_pending or self._cluster.is_cut_short

    def _wait(self) -> None:
        renew_in = self._renewed_at + _RENEW_SECONDS - time.monotonic()
        self._inbox.wait(0 if self.is_busy else renew_in, self._periodic.wake_up)

    def step(self) -> None:
        """One turn of the loop: a batch of events, a little periodic work, and the lease."""
        with self._deciding:
            began, inbox = time.perf_counter(), self._inbox
            batch = inbox.read()
            self._cluster.state.lag_seconds = inbox.lag_seconds
            if batch.positions or self._cluster.is_cut_short:
                self._cluster = self._handle(self._cluster, batch)
                if not batch.is_calm:
                    self._stats.note_decision(time.perf_counter() - began)
            # Events go first, but even a flood of them leaves periodic work a turn now and then.
            if not inbox.has_events() or self._periodic.is_starved:
                self._periodic.step(self._cluster, partial(self._commit, self._cluster, Batch()))
                self._garbage.collect()
            if time.monotonic() - self._renewed_at >= _RENEW_SECONDS:
                self._renew(self._cluster)

    def tick(self, name: str) -> bool:
        """Request a periodic task. Returns whether the event loop is alive."""
        self._periodic.ask(name)
        return time.monotonic() - self._renewed_at < _STALLED_SECONDS

    def persistent_jobs(self) -> dict[str, JobSpec] | None:
        """The persistent jobs' full specs as of the last commit. None while Redis is away."""
        return self._persistent

    def resign(self) -> None:
        self._deciding.acquire()  # never released, so that nothing more is decided
        with suppress(NotLeader):
            self._store.release()

    def _now(self) -> float:
        """Redis's clock, the only one that the cluster trusts."""
        return time.monotonic() + self._clock_offset

    def _read_clock(self) -> None:
        self._clock_offset = self._store.now() - time.monotonic()
        self._renewed_at = time.monotonic()

    def _load(self) -> Cluster:
        self._persistent = self._shown_error = None
        settings = self._store.settings_in_force(self._settings, POLICIES)
        try:
            weights = records.chosen_weights(self._store.connection)
            policy, problem = make_policy(settings.policy, weights, "the stored model"), None
        except BadInput as error:
            name = "auto" if POLICIES[self._settings.policy].model_kind else self._settings.policy
            settings, policy = replace(settings, policy=name), make_policy(name)
            problem = f"{name} is running, because {error}"
        stored = self._store.load(policy.applied_to(settings), machine_id(), policy.model)
        try:
            members.reapply(self._store.connection)
        except (NotAllowed, Refused) as error:
            log.error("cannot apply the users' credentials", error=str(error))
        self._read_clock()
        self._logged_states = {job.id: job.state for job in stored.jobs}
        self._periodic.start_over()
        log.info("scheduling", policy=settings.policy, unfinished_jobs=len(stored.jobs))
        cluster = Cluster(settings, policy, stored, self._now())
        cluster.policy_error = (math.inf, problem) if problem else None
        self._garbage.keep_all()
        return cluster

    def _with_earlier_jobs(self, cluster: Cluster, event: events.Event) -> events.Event:
        """Add the states of a submission's finished dependencies, which only the store has."""
        if not (isinstance(event, events.Submitted) and event.spec.after):
            return event
        unknown = (job for job in event.spec.after[:1000] if not known_state(cluster.state, job))
        found = {job: state for job in unknown if (state := self._stored_state(job))}
        ended = [job for job in event.spec.counterparts if job not in cluster.state.jobs]
        found |= {job.id: job.state for job in records.load_records(self._store.connection, ended)}
        return replace(event, earlier=found)

    def _stored_state(self, job_id: str) -> State | None:
        with suppress(ValueError):
            if ids.parse_job_id(job_id, "-") != job_id:
                return None
            if job := records.read_job(self._store.connection, job_id):
                return job.state
            array = records.array_records(self._store.connection, [job_id]).get(job_id)
            return array_state(array) if array else None
        return None

    def _renew(self, cluster: Cluster) -> None:
        stats, seconds, state = self._stats, self._periodic.seconds, cluster.state
        stats.round_seconds = seconds.get("schedule", 0.0) + seconds.get("update_priorities", 0.0)
        stats.running = len(state.active)
        intervals = intervals_for(
            stats.running, len(state.node_infos), self._settings.node_timeout_seconds
        )
        self._store.renew({"effort": stats, "pace": intervals})
        self._read_clock()
        self._periodic.check_nodes_if_due()
        self._task_requests.withdraw_readers_if_due(self._now())

    def _handle(self, cluster: Cluster, batch: Batch) -> Cluster:
        while failed := self._apply(cluster, batch):
            # The failed event may be half applied, so reload and redo the batch without it.
            batch.envelopes.remove(failed)
            batch.answers.clear()
            cluster = self._load()
        if cluster.is_cut_short or not batch.is_calm:
            cluster.react(self._now())
            if cluster.state.queue.new:
                self._periodic.ask("explain")
        else:
            cluster.state.touch_reranked(_RERANKED_IN_A_COMMIT)
        self._commit(cluster, batch)
        return cluster

    def _apply(self, cluster: Cluster, batch: Batch) -> events.Envelope | None:
        """Apply the batch's events. Stop at the first that raises, and return it."""
        for envelope in batch.envelopes:
            try:
                if isinstance(envelope.event, events.EnrolRequested):
                    members.enrol(self._store.connection, envelope.event)
                elif isinstance(envelope.event, events.PolicyChosen):
                    self._choose_policy(cluster, envelope.event)
                elif isinstance(asked := envelope.event, Request):
                    self._task_requests.answer(cluster, batch, asked, envelope.sender, self._now())
                else:
                    event = self._with_earlier_jobs(cluster, envelope.event)
                    connection, state = self._store.connection, cluster.state
                    event = with_finished(connection, state, event, envelope.sender)
                    # A sender can choose its entry's id, and so claim a time in the future.
                    cluster.handle(
                        envelope._replace(event=event, at=min(envelope.at, self._now() + 1))
                    )
            except Exception as error:
                if isinstance(error, Unreachable) and not isinstance(error, Refused):
                    raise
                batch.set_aside.append(
                    f"{type(envelope.event).__name__} of {envelope.sender}: {error!r}"[:500]
                )
                return envelope
        return None

    def _choose_policy(self, cluster: Cluster, chosen: events.PolicyChosen) -> None:
        choices = records.policy_choices(self._store.connection)
        if chosen.after_choices in (None, choices + bool(cluster.state.changes.settings)):
            policy = make_policy(chosen.name, chosen.weights, "the model")
            cluster.use(chosen.name, policy, self._now(), chosen.weights)

    def _commit(self, cluster: Cluster, batch: Batch) -> None:
        changes = cluster.state.take_changes(_WAITS_IN_A_COMMIT)
        send_assignments(self._outbox, changes)
        forward_requests(self._outbox, batch, cluster.state)
        self._store.commit(changes, batch, self._outbox.take())
        self._persistent = {job.id: job.spec for job in cluster.state.persistent.values()}
        self.has_jobs = bool(cluster.state.jobs)
        if changes.webhooks or changes.idle_notices:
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

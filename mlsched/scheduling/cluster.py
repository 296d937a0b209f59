"""The state machine that the scheduler and the simulator drive with events and passes."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec.structs import replace

from mlsched.model.events import CALM_EVENTS, Envelope, Submitted
from mlsched.model.job import Job, Priority, Reason
from mlsched.model.plan import Plan, Start, Wait
from mlsched.model.settings import Settings
from mlsched.scheduling.budget import BOUNDED, UNLIMITED, Budget
from mlsched.scheduling.lifecycle import (
    bookings,
    gangs,
    handlers,
    idleness,
    node_health,
    scaling,
    suspension,
    sweeps,
    transitions,
)
from mlsched.scheduling.plan_checks import check_plan, plain_plan
from mlsched.scheduling.resources import placing
from mlsched.scheduling.resources.accounts import gpu_weight
from mlsched.scheduling.state import ClusterState, Records
from mlsched.scheduling.view import Policy, View

#: A cluster is large once its job classes, times its nodes and preemptible jobs, pass this. An
#: unlimited pass would then hold up events.
LARGE = 2000
#: How long bounded passes reuse the results of searches.
_MEMO_SECONDS = 10.0
#: Running jobs are also reranked early, in rotation: this many per call, or enough to cover them
#: all within this many calls.
_RUNNING_REVIEWED, _REVIEWS_FOR_ALL = 20, 60
_RETRY_SECONDS = 10.0
#: How often fair-share usage is saved. A restart loses up to this much of it.
_SAVE_SHARES_SECONDS = 10.0


def _are_twins(one: Job, other: Job) -> bool:
    """Whether both jobs belong to one array and have not run, and so have the same priority."""
    if one.number != other.number or one.user != other.user or one.attempts or other.attempts:
        return False
    return (one.spec.urgency, one.spec.deadline_at) == (other.spec.urgency, other.spec.deadline_at)


class Cluster:
    def __init__(
        self,
        settings: Settings,
        policy: Policy,
        records: Records,
        now: float,
        explains: bool = True,
    ) -> None:
        self._configured = settings
        self.state = ClusterState(policy.applied_to(settings), records)
        self.policy = policy
        #: The policy's latest failure, and when it happened.
        self.policy_error: tuple[float, str] | None = None
        #: Since when the scheduler has been listening without a break. It is reset after a stall.
        self.watching_since = now
        self._explains = explains
        self._may_start = False
        self._refreshed = 0
        self._memo: dict[object, Any] = {}
        self._memo_cleared_at = now
        #: Whether the last pass left work for the next.
        self.is_cut_short = False
        self._shares_saved_at = now

    def handle(self, envelope: Envelope) -> None:
        if queued := handlers.apply(self.state, envelope):
            self._rank(queued, envelope.at)
        if isinstance(envelope.event, Submitted) and queued and not queued[0].spec.is_elastic:
            self._may_start |= placing.could_fit(queued[0].spec, self.state.capacity(envelope.at))
        elif not isinstance(envelope.event, CALM_EVENTS):
            self._may_start = True

    def use(self, name: str, policy: Policy, now: float, weights: bytes = b"") -> None:
        """Change the policy, and rerank all jobs, as two policies' priorities do not compare."""
        state = self.state
        settings = policy.applied_to(replace(self._configured, policy=name))
        state.settings = state.changes.settings = settings
        state.lengths.recall_seconds = settings.recall_seconds
        state.changes.model, state.changes.weights = policy.model, weights
        self.policy, self.policy_error = policy, None
        self._rank(state.jobs.values(), now)
        state.touch_reranked(len(state.reranked))

    @property
    def is_large(self) -> bool:
        state = self.state
        return (
            len(state.queue.job_classes) * (len(state.node_infos) + len(state.preemptible)) > LARGE
        )

    @property
    def may_move(self) -> bool:
        """Whether a running job might be better off on another type of GPU."""
        return len(self.state.preemptible) > 0 and len(self.state.gpu_types) > 1

    def budget(self, classes: Iterable[str] = ()) -> Budget:
        """What a pass may cost at the cluster's present size."""
        return BOUNDED._replace(classes=classes, memo=self._memo) if self.is_large else UNLIMITED

    def react(self, now: float) -> None:
        """Run a pass after events. A bounded pass is skipped if nothing could start."""
        if not self.is_large or self.is_cut_short or self._may_start:
            self.schedule(now, self.budget())

    def begin_round(self, now: float) -> list[str]:
        """Begin a round, and return all job classes for one or more passes to examine."""
        state = self.state
        self._record_waits({}, state.waits.keys() - state.queue.job_classes)
        self._note_who_waits()
        if not 0 <= now - self._memo_cleared_at < _MEMO_SECONDS:
            self._memo.clear()
            self._memo_cleared_at = now
        return sorted(state.queue.job_classes, key=state.queue.first_entry)

    def schedule(self, now: float, budget: Budget = UNLIMITED) -> None:
        """One pass: have the policy plan, check the plan, carry it out, and record who waits."""
        state = self.state
        self.is_cut_short = self._may_start = False
        if now < state.paused_until:
            return
        state.budget, state.accounts.min_interval_seconds = budget, budget.accounting_seconds
        state.accounts.advance(now)
        if state.booked:
            bookings.review(state, now)
        if state.delayed:
            self._rank(transitions.release_delayed(state, now), now)
        if state.persistent:
            scaling.adjust(state, now)
        if state.suspended:
            sweeps.review(state, now)
        if state.suspended and len(state.capacity(now)) < len(state.node_infos):
            suspension.resume_on_closed_nodes(state, now)
        plan, examined = Plan(), list[str]()
        if is_exhaustive := budget.classes is None:
            state.queue.new.clear()
        else:
            budget = budget._replace(classes=self._still_queued(budget.classes or (), examined))
        if state.queue or state.contended or state.draining or state.elastic or self.may_move:
            self.rank_due(now, budget.rankings)
            state.count_capacity(state.capacity(now))
            plan = self._checked_plan(now, budget)
        for job_id in plan.preemptions:
            transitions.request_stop(state, state.jobs[job_id], Reason.PREEMPTED)
        is_kept = state.stopping.__contains__
        state.destinations = {i: to for i, to in state.destinations.items() if is_kept(i)}
        state.destinations |= plan.destinations
        state.moves = {i: to for i, to in state.moves.items() if is_kept(i)} | plan.moves
        for job_id in plan.suspensions:
            suspension.suspend(state, state.jobs[job_id], now)
        for job_id in plan.resizes:
            transitions.request_stop(state, state.jobs[job_id], Reason.RESIZED)
        for job_id, batch in plan.batches.items():
            transitions.set_batch(state, state.jobs[job_id], batch)
        for start in plan.starts:
            if not self._within_quota(start):
                continue
            if job := state.suspended.get(start.job):
                suspension.resume(state, job, start.allocations, start.backfilled, now)
            else:
                transitions.start(state, start, now, plan.model)
        is_refused = any(job_id not in state.stopping for job_id in plan.suspensions)
        self.is_cut_short = plan.is_cut_short or is_refused
        self._record_waits(plan.waits, state.waits if is_exhaustive else examined)
        if is_exhaustive:
            self._note_who_waits()
        self._note_contention(plan, now)

    def _still_queued(self, job_classes: Iterable[str], seen: list[str]) -> Iterator[str]:
        queue = self.state.queue
        for job_class in filter(queue.job_classes.__contains__, job_classes):
            queue.new.pop(job_class, None)
            seen.append(job_class)
            yield job_class

    def _within_quota(self, start: Start) -> bool:
        """Check the quota again: the plan may have counted on a job that is still stopping."""
        job = self.state.jobs[start.job]
        if (quota := self.state.roster.quotas.get(job.user)) is None:
            return True
        spec = job.spec.shaped(start.shape) if start.shape else job.spec
        state = self.state
        nodes = ((each, state.node_infos[each.node].node.spec) for each in start.allocations)
        gpus = sum(gpu_weight(each, node, state.gpu_types) for each, node in nodes)
        left = state.accounts.allowances([(job.user, quota)])[job.user]
        return spec.amount._replace(gpus=gpus).within(left)

    def _note_who_waits(self) -> None:
        waits = self.state.waits
        self.state.accounts.waiting = {
            user
            for user, job_classes in self.state.queue.users.items()
            if any(each not in waits or waits[each].is_for_others for each in job_classes)
        }

    def _note_contention(self, plan: Plan, now: float) -> None:
        state = self.state
        state.promised = plan.promised
        if plan.is_overdue and plan.reserved_for:
            state.overdue.add(plan.reserved_for)
        if any(start.job == state.reserved_for for start in plan.starts):
            state.reserved_for = None  # if preempted, it must earn a reservation again
        if plan.reserved_for and plan.reserved_for != state.reserved_for:
            earlier = View(state, now).reserved_for()
            if not earlier or state.jobs[plan.reserved_for].spec.amount > earlier.spec.amount:
                state.reserved_for, state.reserved_since = plan.reserved_for, now
        if state.accounts.held and now - self._shares_saved_at >= _SAVE_SHARES_SECONDS:
            state.changes.fair_shares, self._shares_saved_at = state.accounts.fair_shares, now

    def refresh_running(self) -> None:
        """Rerank some running jobs, so that the priorities shown to users stay recent."""
        active = self.state.active
        first = self._refreshed if self._refreshed < len(active) else 0
        needed = len(active) // _REVIEWS_FOR_ALL
        self._refreshed = first + max(_RUNNING_REVIEWED, needed)
        for job_id in islice(active, first, self._refreshed):
            self.state.rankings.ask(job_id)

    def rank_due(self, now: float, limit: int = UNLIMITED.rankings) -> int:
        """Update the priorities that are due, and return how many there were."""
        count = 0
        # One job's new rank may show that those of its burst are due too.
        while due := self.state.rankings.take(now, limit - count):
            self._rank(map(self.state.jobs.__getitem__, due), now)
            count += len(due)
        return count

    def check_nodes(self, now: float) -> None:
        """Mark silent nodes, requeue their restartable jobs, and act on other timeouts."""
        node_health.check(self.state, now, self.watching_since)
        gangs.check(self.state, now, self.watching_since)
        bookings.review(self.state, now)
        suspension.rescue_stranded(self.state, now)
        idleness.review(self.state, now)
        self.state.changes.measured |= self.state.meter.take(now)

    def _checked_plan(self, now: float, budget: Budget) -> Plan:
        try:
            plan = self.policy.plan(View(self.state, now, self._explains, budget))
            check_plan(self.state, plan, now)
        except Exception as error:
            self.policy_error = (
                now,
                f"a plain order was used after {type(error).__name__}: {error}",
            )
            plan = plain_plan(View(self.state, now))
        return plan

    def _rank(self, jobs: Iterable[Job], now: float) -> None:
        state, view = self.state, View(self.state, now)
        before, new, long_wait = None, Priority(), state.settings.long_wait_seconds
        for job in jobs:
            if not (is_twin := before and _are_twins(before, job)):
                state.lengths.observe(job, now)
                state.lengths.review(job)
            if now - job.submitted_at >= long_wait and self._has_waited_long(job, now):
                state.rerank(state.long_waits.add(job))
                is_twin = False
            try:
                if not is_twin:
                    before, new = job, self.policy.priority(job, view)
                if not math.isfinite(new.value):
                    raise ValueError(f"the priority of {job.id} is {new.value}")
            except Exception as error:
                self.policy_error = (now, f"{type(error).__name__}: {error}")
                new = Priority(until=now + _RETRY_SECONDS)
            old, job.priority = job.priority, new
            if new.until is not None:
                state.rankings.ask(job.id, max(new.until, now + 1e-3))
            if (new.value, new.factors) != (old.value, old.factors):
                (state.reranked if state.budget.defers_writes else state.changes.jobs)[job.id] = job
            if new.value != old.value:
                if job.id in state.queue:
                    state.queue.reorder(job)
                elif job.id in state.active:
                    state.preemptible.file(job)
        state.rerank(())

    def _has_waited_long(self, job: Job, now: float) -> bool:
        is_in_line = job.job_class is not None or job.holds_devices
        return is_in_line and job.waited_seconds(now) >= self.state.settings.long_wait_seconds

    def _record_waits(self, waits: dict[str, Wait], outdated: Iterable[str]) -> None:
        known, changes = self.state.waits, self.state.changes.waits
        for job_class in [each for each in outdated if each in known and each not in waits]:
            del known[job_class]
            changes[job_class] = None
        for job_class, wait in waits.items():
            if known.get(job_class) != wait:
                known[job_class] = changes[job_class] = wait

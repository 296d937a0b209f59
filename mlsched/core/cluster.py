"""The core as its drivers use it: events, rounds, priority updates and node checks."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from mlsched.core import gangs, intake, lifecycle, nodes, placing, services
from mlsched.core.checks import check_plan
from mlsched.core.fallback import plain_plan
from mlsched.core.state import ClusterState, Records
from mlsched.core.view import Policy, View
from mlsched.model.events import CALM_EVENTS, Envelope, Submitted
from mlsched.model.job import Job, Priority, Reason
from mlsched.model.plan import Plan, Start, Wait
from mlsched.model.settings import Settings

#: A cluster is large once its lanes, times its nodes and preemptible jobs, pass this. From there on
#: a whole round would hold up events, so each round has a focus.
LARGE = 2000
#: How long such rounds go on what one of them has found.
_FINDINGS_SECONDS = 10.0
#: Jobs ranked afresh before a round without a focus.
_RANKED_AT_ONCE = 2000
#: Running jobs that are ranked afresh, in turn, before their priority falls due: so many at a
#: time, or in a large cluster enough to come round to each within so many times.
_RUNNING_REVIEWED, _REVIEWS_FOR_ALL = 20, 30
_RETRY_SECONDS = 10.0
#: A restart of the scheduler forgets up to this much of everyone's use, for fair share.
_STANDINGS_SECONDS = 10.0


def _are_twins(one: Job, other: Job) -> bool:
    """Jobs of one array that have not run, and so have one priority."""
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
        self.state = ClusterState(settings, records)
        self.policy = policy
        #: The policy's latest failure, and when it happened.
        self.policy_error: tuple[float, str] | None = None
        #: Since when it has been listening without a break. A driver that stalls moves it on.
        self.watching_since = now
        self._explains = explains
        self._may_start = False
        self._reviewed, self._found_at = 0, now
        #: Whether the last round has left work to the next.
        self.is_cut_short = False
        self._standings_saved_at = now

    def handle(self, envelope: Envelope) -> None:
        if queued := intake.apply(self.state, envelope):
            self._rank(queued, envelope.at)
        if isinstance(envelope.event, Submitted) and queued and not queued[0].spec.is_elastic:
            self._may_start |= placing.could_fit(queued[0].spec, self.state.room(envelope.at))
        elif not isinstance(envelope.event, CALM_EVENTS):
            self._may_start = True

    def use(self, name: str, policy: Policy, now: float, weights: bytes = b"") -> None:
        """Change the policy. All jobs are ranked at once, as two policies' figures do not mix."""
        state = self.state
        state.settings = state.changes.settings = replace(state.settings, policy=name)
        state.changes.model, state.changes.weights = policy.model, weights
        self.policy, self.policy_error = policy, None
        self._rank(state.jobs.values(), now)
        state.touch_reranked(len(state.reranked))

    @property
    def is_large(self) -> bool:
        state = self.state
        return len(state.queue.lanes) * (len(state.ledgers) + len(state.preemptible)) > LARGE

    def react(self, now: float) -> None:
        """The round that follows events."""
        if not self.is_large:
            self.schedule(now)
        elif self.is_cut_short or self._may_start:
            self.schedule(now, [])

    def survey(self, now: float) -> list[str]:
        """The lanes of a large cluster. Rounds that have them in focus, one after another, do
        what a whole round would."""
        state = self.state
        self._record_waits({}, state.waits.keys() - state.queue.lanes)
        self._note_who_waits()
        if not 0 <= now - self._found_at < _FINDINGS_SECONDS:
            state.findings.clear()
            self._found_at = now
        return sorted(state.queue.lanes, key=state.queue.first_entry)

    def schedule(self, now: float, focus: Iterable[str] | None = None) -> None:
        """One round: plan, check, carry out, and record why the rest wait.

        The lanes of `focus` are taken one by one, so a driver can end the round at any of them.
        """
        state = self.state
        self.is_cut_short = self._may_start = False
        if now < state.paused_until:
            return
        state.is_hurried = focus is not None
        state.accounts.grain_seconds = 1.0 if state.is_hurried else 0.0
        state.accounts.advance(now)
        if state.delayed:
            self._rank(lifecycle.release_delayed(state, now), now)
        if state.services:
            services.adjust(state, now)
        plan = Plan()
        seen: list[str] = []
        if focus is None:
            state.queue.new.clear()
        else:
            focus = self._still_queued(focus, seen)
        if state.queue or state.contended or state.draining or state.elastic:
            if focus is None:
                self.rank_due(now)
            state.accounts.capacity = state.room(now).capacity
            plan = self._checked_plan(now, focus)
        for job_id in plan.preemptions:
            lifecycle.request_stop(state, state.jobs[job_id], Reason.PREEMPTED)
        for job_id in plan.resizes:
            lifecycle.request_stop(state, state.jobs[job_id], Reason.RESIZED)
        for job_id, batch in plan.batches.items():
            lifecycle.set_batch(state, state.jobs[job_id], batch)
        for start in plan.starts:
            if self._within_quota(start):
                lifecycle.start(state, start, now, plan.model)
        self.is_cut_short = plan.is_cut_short
        self._record_waits(plan.waits, state.waits if focus is None else seen)
        if focus is None:
            self._note_who_waits()
        self._note_contention(plan, now)

    def _still_queued(self, lanes: Iterable[str], seen: list[str]) -> Iterator[str]:
        queue = self.state.queue
        for lane in filter(queue.lanes.__contains__, lanes):
            queue.new.pop(lane, None)
            seen.append(lane)
            yield lane

    def _within_quota(self, start: Start) -> bool:
        """A start may have counted on the end of a job that is only stopping."""
        job = self.state.jobs[start.job]
        if (quota := self.state.roster.quotas.get(job.user)) is None:
            return True
        spec = job.spec.shaped(start.shape) if start.shape else job.spec
        return spec.amount.within(self.state.accounts.allowances([(job.user, quota)])[job.user])

    def _note_who_waits(self) -> None:
        waits = self.state.waits
        self.state.accounts.waiting = {
            user
            for user, lanes in self.state.queue.users.items()
            if any(lane not in waits or waits[lane].is_for_others for lane in lanes)
        }

    def _note_contention(self, plan: Plan, now: float) -> None:
        state = self.state
        state.promised = plan.promised
        if any(start.job == state.reserved_for for start in plan.starts):
            state.reserved_for = None  # if it is preempted, it has to earn that again
        if plan.reserved_for and plan.reserved_for != state.reserved_for:
            earlier = View(state, now).reserved_for()
            if not earlier or state.jobs[plan.reserved_for].spec.amount > earlier.spec.amount:
                state.reserved_for, state.reserved_since = plan.reserved_for, now
        if state.accounts.held and now - self._standings_saved_at >= _STANDINGS_SECONDS:
            state.changes.standings, self._standings_saved_at = state.accounts.standings, now

    def review_running(self) -> None:
        """Have some running jobs ranked afresh, so that the figures which are shown stay recent."""
        active = self.state.active
        first = self._reviewed if self._reviewed < len(active) else 0
        needed = len(active) // _REVIEWS_FOR_ALL if self.state.is_hurried else 0
        self._reviewed = first + max(_RUNNING_REVIEWED, needed)
        for job_id in islice(active, first, self._reviewed):
            self.state.reviews.ask(job_id)

    def rank_due(self, now: float, limit: int = _RANKED_AT_ONCE) -> int:
        """Returns how many jobs it has ranked."""
        if due := self.state.reviews.take(now, limit):
            self._rank(map(self.state.jobs.__getitem__, due), now)
        return len(due)

    def check_nodes(self, now: float) -> None:
        """Mark silent nodes, and requeue those of their jobs that allow it."""
        nodes.check(self.state, now, self.watching_since)
        gangs.check(self.state, now, self.watching_since)

    def _checked_plan(self, now: float, focus: Iterable[str] | None) -> Plan:
        try:
            plan = self.policy.plan(View(self.state, now, self._explains, focus))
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
        before, new = None, Priority()
        for job in jobs:
            try:
                if not (before and _are_twins(before, job)):
                    before, new = job, self.policy.priority(job, view)
                if not math.isfinite(new.value):
                    raise ValueError(f"the priority of {job.id} is {new.value}")
            except Exception as error:
                self.policy_error = (now, f"{type(error).__name__}: {error}")
                new = Priority(until=now + _RETRY_SECONDS)
            old, job.priority = job.priority, new
            if new.until is not None:
                state.reviews.ask(job.id, max(new.until, now + 1e-3))
            if (new.value, new.factors) != (old.value, old.factors):
                (state.reranked if state.is_hurried else state.changes.jobs)[job.id] = job
            if new.value != old.value:
                if job.id in state.queue:
                    state.queue.reorder(job)
                elif job.id in state.active:
                    state.preemptible.file(job)

    def _record_waits(self, waits: dict[str, Wait], outdated: Iterable[str]) -> None:
        known, changes = self.state.waits, self.state.changes.waits
        for lane in [lane for lane in outdated if lane in known and lane not in waits]:
            del known[lane]
            changes[lane] = None
        for lane, wait in waits.items():
            if known.get(lane) != wait:
                known[lane] = changes[lane] = wait

"""The core as its drivers use it: events, rounds, priority updates and node checks."""

import math
from collections.abc import Iterable
from itertools import islice

from mlsched.core import intake, lifecycle, nodes
from mlsched.core.checks import check_plan
from mlsched.core.fallback import plain_plan
from mlsched.core.state import ClusterState, Records
from mlsched.core.view import Policy, View
from mlsched.model.events import Envelope
from mlsched.model.job import Job, Priority, Reason
from mlsched.model.plan import Plan, Wait
from mlsched.model.settings import Settings

#: Queued jobs ranked afresh in one update, so that a long queue cannot hold up events.
RANKED_PER_UPDATE = 2000


class Cluster:
    def __init__(self, settings: Settings, policy: Policy, records: Records, now: float) -> None:
        self.state = ClusterState(settings, records)
        self.policy = policy
        #: The policy's latest failure, and when it happened.
        self.policy_error: tuple[float, str] | None = None
        #: Since when it has been listening without a break. A driver that stalls moves it on.
        self.watching_since = now
        self._unranked = iter(list[Job]())

    def handle(self, envelope: Envelope) -> None:
        if queued := intake.apply(self.state, envelope):
            self._rank([queued], envelope.at)

    def schedule(self, now: float) -> None:
        """One round: plan, check, carry out, and record why the rest wait."""
        state = self.state
        if now < state.paused_until:
            return
        self._rank(lifecycle.release_delayed(state, now), now)
        plan = self._checked_plan(now) if state.queue else Plan()
        for job_id in plan.preemptions:
            lifecycle.request_stop(state, state.jobs[job_id], Reason.PREEMPTED)
        for start in plan.starts:
            lifecycle.start(state, start, now)
        self._record_waits(plan.waits)

    def update_priorities(self, now: float) -> None:
        self._rank(self.state.active.values(), now)
        # Oldest first, so that a partial pass never lifts a job above an equal, older one.
        batch = list(islice(self._unranked, RANKED_PER_UPDATE))
        if not batch:
            self._unranked = iter(list(self.state.jobs.values()))
            batch = list(islice(self._unranked, RANKED_PER_UPDATE))
        self._rank((job for job in batch if job.id in self.state.queue), now)

    def check_nodes(self, now: float) -> None:
        """Mark silent nodes, and requeue those of their jobs that allow it."""
        nodes.check(self.state, now, self.watching_since)

    def _checked_plan(self, now: float) -> Plan:
        try:
            plan = self.policy.plan(View(self.state, now))
            check_plan(self.state, plan, now)
        except Exception as error:
            self.policy_error = (now, f"{type(error).__name__}: {error}")
            plan = plain_plan(View(self.state, now))
        return plan

    def _rank(self, jobs: Iterable[Job], now: float) -> None:
        state, view = self.state, View(self.state, now)
        for job in jobs:
            try:
                priority = self.policy.priority(job, view)
                if not math.isfinite(priority.value):
                    raise ValueError(f"the priority of {job.id} is {priority.value}")
            except Exception as error:
                self.policy_error = (now, f"{type(error).__name__}: {error}")
                priority = Priority()
            if priority != job.priority:
                job.priority = priority
                state.touch_job(job)
                state.queue.refile(job)

    def _record_waits(self, waits: dict[str, Wait]) -> None:
        state = self.state
        for lane in state.waits.keys() | waits.keys():
            if state.waits.get(lane) != waits.get(lane):
                state.changes.waits[lane] = waits.get(lane)
        state.waits = waits

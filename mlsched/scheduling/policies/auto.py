"""The default policy: the least work first, weighted by MLF-H's terms.

    priority = learning + deadline + waiting + ln(LONGEST / (SHORTEST + work))

Work is the GPU time that a job still needs. Through the logarithm, a term of 1 counts like having
e times less of it. To that order `auto` adds fair share between users, preemption, one reservation,
backfill, migration and the sizing of elastic jobs.
"""

import math
from functools import partial

from mlsched.model.job import Job, Priority
from mlsched.model.plan import Plan
from mlsched.scheduling.elastic.knapsack import share_by_value
from mlsched.scheduling.elastic.resizing import Share, resize
from mlsched.scheduling.elastic.sizes import UNKNOWN_SECONDS, Sizes
from mlsched.scheduling.passes.fair_share import FairShare, fair_order
from mlsched.scheduling.passes.migration import migrate
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies import terms
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.predict.remaining import estimated_seconds, limit_seconds
from mlsched.scheduling.view import View

#: Jobs with much less work than this are near equals, so urgency and loss decide among them.
SHORTEST_SECONDS = 1800.0
#: Only keeps the term above zero for all but the very largest jobs.
LONGEST_SECONDS = 1000 * 3600.0
#: A job that is late by more than this share of its remaining time no longer tries to be on time.
HOPELESS = 0.1
#: The default `mlf.remaining_weight`, at which the logarithm has a slope of 1.
_UNIT_WEIGHT = 0.3
#: Persistent jobs go before all others, since callers are waiting for them.
PERSISTENT = Priority(1000.0, {"service": 1000.0})
#: The waiting term alone cannot prevent starvation: in a backlog it grows faster for smaller jobs.
#: This priority is the same for all jobs, so the oldest goes first.
LONG_WAIT = Priority(500.0, {"long wait": 500.0})


class Auto(BasePolicy):
    summary = "the least remaining work first, weighted by urgency, loss, deadline and wait"
    reads_reports = sizes = True

    def priority(self, job: Job, view: View) -> Priority:
        settings, now, spec = view.settings, view.now, job.spec
        if spec.persistent:
            return PERSISTENT
        ran, waited = job.run_seconds(now), job.waited_seconds(now)
        if waited >= settings.long_wait_seconds:
            return LONG_WAIT
        estimate, limit = estimated_seconds(job, view.family(job), now), limit_seconds(job, now)
        expected = max(UNKNOWN_SECONDS, terms.stepped(ran)) if estimate is None else estimate
        if limit is not None:
            expected = min(expected, limit)
        remaining = limit if estimate is None else expected
        work = expected * (spec.total_gpus or spec.workers)
        if spec.is_resizable:
            sizes = Sizes(job, view)
            work = sizes.work * spec.least.workers * (spec.gpus or 1)
        slack = terms.slack_seconds(job, remaining, now)
        until = terms.next_step(job, view, waited, slack)
        if not job.attempt:
            until = min(until, now + settings.long_wait_seconds - waited)
        if slack is not None:
            hopeless = estimate is not None and slack < -HOPELESS * expected
            slack = None if hopeless else terms.stepped(slack)
        gain, iteration, waited = terms.gain(job), terms.iteration(ran), terms.stepped(waited)
        deadline = 0.0 if slack is None else terms.DEADLINE_PEAK * terms.nearness(slack)
        # The larger a job, the longer it must have waited for the same claim.
        wait_scale = max(settings.reserve_after_seconds, 1.0) * (
            1 + math.sqrt(work / terms.HORIZON_SECONDS)
        )
        shortness = math.log(LONGEST_SECONDS / (SHORTEST_SECONDS + work))
        rest = 1 - settings.alpha
        parts = {
            "learning": round(settings.alpha * spec.urgency * gain / iteration, 5),
            "deadline": round(rest * settings.deadline_weight * deadline, 5),
            "remaining": round(settings.remaining_weight / _UNIT_WEIGHT * shortness, 5),
            "waiting": round(rest * settings.waiting_weight * waited / wait_scale, 5),
        }
        factors = {
            "urgency": spec.urgency,
            "gain": gain,
            "iteration": iteration,
            "slack_seconds": slack,
            "remaining_seconds": None if remaining is None else round(remaining),
            "waited_seconds": round(waited),
        }
        return Priority(round(sum(parts.values()), 5), parts, factors, until)

    def share(self, view: View) -> Share:
        return partial(share_by_value, now=view.now)

    def plan(self, view: View) -> Plan:
        margin, shares = math.log(view.settings.preempt_margin), FairShare(view)
        order = shares.order

        def gives_way(running: Job, waiting: Job, overdue: bool) -> bool:
            # The margin keeps near equals from trading places. Urgency is a reason in itself.
            ahead_by = waiting.priority.value - running.priority.value
            is_outranked = ahead_by > margin or (
                ahead_by > 0 and waiting.spec.urgency > running.spec.urgency
            )
            if order.by_user and running.user != waiting.user:
                return shares.gives_way(running, waiting, is_outranked)
            return is_outranked or (overdue and running.attempts[-1].backfilled)

        placement = self.placement(view)
        sized = resize(view, placement, self.share(view), reserves=True, order=fair_order)
        plan = SchedulingPass(
            view, placement, order=order, gives_way=gives_way, reserves=True, sized=sized
        ).run()
        return migrate(view, plan, placement, to_queue=False)

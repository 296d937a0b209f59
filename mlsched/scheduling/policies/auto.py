"""The default policy: the least work first, weighted by MLF-H's terms.

    priority = learning + deadline + waiting + ln(LONGEST / (SHORTEST + work))

Work is the GPU time that a job is predicted to need still. Through the logarithm, a term of 1
counts like having e times less of it. To that order `auto` adds fair share between users,
preemption, one reservation, backfill, migration and the sizing of elastic jobs.
"""

import math
from functools import partial
from typing import Self

from mlsched.model.job import Job, Priority, State
from mlsched.model.plan import Plan
from mlsched.model.settings import Settings
from mlsched.scheduling.elastic.knapsack import share_by_value
from mlsched.scheduling.elastic.resizing import Share, resize
from mlsched.scheduling.elastic.sizes import Sizes
from mlsched.scheduling.lifecycle import eviction
from mlsched.scheduling.passes.fair_share import FairShare, fair_order
from mlsched.scheduling.passes.gpu_moves import move_between_types
from mlsched.scheduling.passes.migration import migrate
from mlsched.scheduling.passes.reservation import RISK
from mlsched.scheduling.passes.scheduling_pass import SchedulingPass
from mlsched.scheduling.policies import terms, tuning
from mlsched.scheduling.policies.base import BasePolicy
from mlsched.scheduling.policies.tuning import Tuning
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
#: A job is suspended on its GPUs for one that would otherwise wait this many times its own length.
SHORTER = 4


def _ties_up(running: Job, waiting: Job, view: View) -> bool:
    """Whether a suspension would leave `running` tied to its GPUs for long, and to little gain."""
    spec = waiting.spec
    has_claim = (spec.urgency > running.spec.urgency or spec.deadline_at) and not spec.persistent
    if has_claim or not running.spec.gpus or not eviction.would_be_suspended(running, view.now):
        return False
    if spec.persistent:  # it never gives them back, and only a young job can start again elsewhere
        has_alternative = view.accounts.capacity[0] > running.spec.total_gpus
        return (
            bool(spec.gpus)
            and has_alternative
            and not eviction.has_little_to_lose(running, view.now)
        )
    # Left alone, it would get the place of the first to end of all the jobs that fill the cluster.
    places = view.accounts.capacity[0] / max(running.spec.total_gpus, spec.total_gpus)
    wait_seconds = view.outlook(running).mean_seconds / max(1.0, places)
    if spec.preemptible or spec.total_gpus >= running.spec.total_gpus:
        is_shorter = SHORTER * view.outlook(waiting).mean_seconds <= wait_seconds
    else:  # a wrong guess would leave the other GPUs idle until it ends
        is_shorter = view.chance_of_lasting(waiting, wait_seconds / SHORTER) <= RISK
    return not (is_shorter or view.has_waited_longest(waiting))


class Auto(BasePolicy):
    summary = "the least remaining work first, weighted by urgency, loss, deadline and wait"
    reads_reports = sizes = True

    def __init__(self, tuning: Tuning | None = None) -> None:
        self._tuning = tuning or {}

    @classmethod
    def create(cls, weights: bytes, source: str) -> Self:
        return cls(tuning.parse(weights, source))

    @property
    def model(self) -> str | None:
        return tuning.describe(self._tuning) or None

    def applied_to(self, settings: Settings) -> Settings:
        return tuning.apply(self._tuning, settings)

    def priority(self, job: Job, view: View) -> Priority:
        settings, now, spec = view.settings, view.now, job.spec
        if spec.persistent:
            return PERSISTENT
        ran, waited = job.run_seconds(now), job.waited_seconds(now)
        if waited >= settings.long_wait_seconds and view.has_waited_longest(job):
            return LONG_WAIT
        estimate, limit = estimated_seconds(job, view.family(job), now), limit_seconds(job, now)
        remaining = limit if estimate is None else min(estimate, limit or math.inf)
        outlook = view.outlook(job)
        # Where jobs can be preempted, trying one costs little. An urgent one gets the same benefit.
        flexible = view.preemptible_share(job.user)
        hope = max(flexible, (spec.urgency - 5) / 5)
        seconds, size = outlook.trial_seconds**hope * outlook.mean_seconds ** (1 - hope), spec
        if spec.is_resizable:
            size = spec.shaped(spec.least)
            seconds = seconds if estimate is None else Sizes(job, view).work
        # Where they cannot, hardware stands idle while a large job gathers it.
        power = flexible + (1 - flexible) * settings.size_power
        work = seconds * (size.total_gpus or size.workers) ** power
        slack = terms.slack_seconds(job, remaining, now)
        until = terms.next_step(job, view, waited, slack)
        if not job.holds_devices:
            until = min(until, now + (-waited % settings.long_wait_seconds or math.inf))
        if slack is not None:
            hopeless = estimate is not None and slack < -HOPELESS * (remaining or 0)
            slack = None if hopeless else terms.stepped(slack)
        gain, iteration, waited = terms.gain(job), terms.iteration(ran), terms.stepped(waited)
        deadline = 0.0 if slack is None else terms.DEADLINE_PEAK * terms.nearness(slack)
        # The more a job would delay others, the longer it must have waited for the same claim.
        wait_scale = max(1.0, settings.least_wait_seconds)
        if settings.reserve_after_seconds is None:
            delay = view.delay_seconds(job, size.devices * outlook.mean_seconds)
            wait_scale += settings.patience * terms.stepped(delay)
        else:
            wait_scale *= 1 + math.sqrt(work / terms.HORIZON_SECONDS)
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
            "predicted_seconds": round(seconds),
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
            if order.by_user and running.user != waiting.user and not waiting.spec.persistent:
                is_due = shares.gives_way(running, waiting, is_outranked)
            elif is_outranked and not running.spec.resumes and _ties_up(running, waiting, view):
                is_due = False
            else:
                is_due = is_outranked
            if overdue or waiting.state is State.SUSPENDED:
                is_due |= running.attempts[-1].backfilled and (
                    running.user == waiting.user or not order.by_user
                )
            # It is no use suspending a job that would end before its GPU memory had been copied.
            cost = is_due and not running.spec.resumes and view.copy_seconds(running)
            return view.median_seconds(running) > cost if cost else is_due

        placement = self.placement(view)
        sized = resize(view, placement, self.share(view), reserves=True, order=fair_order)
        plan = SchedulingPass(
            view, placement, order=order, gives_way=gives_way, reserves=True, sized=sized
        ).run()
        return move_between_types(view, migrate(view, plan, placement), placement)

"""The priority of MLF-H (Wang, Liu and Shen, CoNEXT 2020).

    priority = alpha x urgency x (1 / I) x gain
             + (1 - alpha) x (g_d x deadline + g_r x shortness + g_w x waiting)

A job ranks high while it is young and its loss is falling, when its deadline is near, when little
of it remains, and when it has waited. The paper leaves units and edge cases open; the constants
below settle them, and docs/policies.md gives the reasons.
"""

import math

from mlsched.core.view import View
from mlsched.model.job import Job, Priority
from mlsched.predict import learning

#: The unit of run time, slack and remaining time.
HORIZON_SECONDS = 3600.0
#: The gain of a job that has not run, reports nothing, or is too noisy to judge.
UNKNOWN_GAIN = 0.6
#: The gain of a flat loss. Above zero, so that urgency still orders such jobs.
FLAT_GAIN = 0.1
#: The deadline factor with no slack left: about the worth of a new job of middling urgency.
DEADLINE_PEAK = 5.0


def mlf_priority(job: Job, view: View) -> Priority:
    settings, now = view.settings, view.now
    remaining = view.remaining_seconds(job)
    waited = _two_digits(job.waited_seconds(now))
    iteration = 1 + math.log1p(_two_digits(job.run_seconds(now)) / HORIZON_SECONDS)
    gain = _gain(job)
    slack = _slack_seconds(job, remaining, now)
    deadline = 0.0 if slack is None else DEADLINE_PEAK * _nearness(slack)
    shortness = _nearness(HORIZON_SECONDS if remaining is None else remaining)
    waiting = waited / max(settings.reserve_after_seconds, 1.0)
    rest = 1 - settings.alpha
    terms = {
        "learning": settings.alpha * job.spec.urgency * gain / iteration,
        "deadline": rest * settings.deadline_weight * deadline,
        "remaining": rest * settings.remaining_weight * shortness,
        "waiting": rest * settings.waiting_weight * waiting,
    }
    terms = {name: round(value, 4) for name, value in terms.items()}
    factors = {
        "urgency": job.spec.urgency,
        "gain": round(gain, 3),
        "iteration": round(iteration, 3),
        "slack_seconds": slack,
        "remaining_seconds": None if remaining is None else _two_digits(remaining),
        "waited_seconds": waited,
    }
    return Priority(round(sum(terms.values()), 4), terms, factors)


def _gain(job: Job) -> float:
    if max(job.progress.training.non_finite_run, job.progress.validation.non_finite_run) > 1:
        return FLAT_GAIN
    pace = learning.pace(job.progress, job.spec.mode)
    # Healthy losses slow down early on. The root keeps them apart from those that are flat.
    return UNKNOWN_GAIN if pace is None else max(FLAT_GAIN, math.cbrt(pace))


def _slack_seconds(job: Job, remaining: float | None, now: float) -> float | None:
    """How long it can still afford to wait. A missed deadline counts as none."""
    if job.spec.deadline_at is None or job.spec.deadline_at < now:
        return None
    return _two_digits(job.spec.deadline_at - now - (remaining or 0))


def _nearness(seconds: float) -> float:
    """The paper's 1 / time, without its pole: 1 at zero, a half at the horizon."""
    return HORIZON_SECONDS / (HORIZON_SECONDS + seconds)


def _two_digits(seconds: float) -> float:
    """Round down, so that a long queue's records are not all rewritten every second."""
    whole = max(0, int(seconds))
    return float(whole - whole % 10 ** max(0, len(str(whole)) - 2))

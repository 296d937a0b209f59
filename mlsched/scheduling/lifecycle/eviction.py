"""When and how a job may be preempted or resized. These rules bind all policies.

A job that saves is stopped and started again. Any other is suspended in place. If that cannot be
done, it is restarted only while it has little to lose.
"""

from collections.abc import Mapping

from mlsched.model.job import Job, State
from mlsched.model.messages import Evidence
from mlsched.model.settings import Settings
from mlsched.scheduling.resources import suspended
from mlsched.scheduling.resources.node_info import NodeInfo

#: The most work that the restart of a job which does not save may throw away.
MOST_WASTE_SECONDS = 600.0
#: How long after a suspension has failed it is tried again.
RETRY_SECONDS = 600.0


def loses_work(job: Job) -> bool:
    """Whether the job has ever restarted without making use of its earlier progress."""
    return not job.spec.resumes and any(attempt.resumed is False for attempt in job.attempts)


def saves(job: Job) -> bool:
    """Whether there is evidence that a restart would keep the job's work."""
    if job.spec.resumes:
        return True
    if loses_work(job):
        return False
    tasks = job.attempts[-1].tasks if job.attempts else ()
    return (
        job.spec.is_elastic
        or any(attempt.resumed for attempt in job.attempts)
        or any(Evidence.ASKS in task.notes.evidence for task in tasks)
    )


def unsuspendable(job: Job) -> str | None:
    """Why the job's running attempt can never be suspended."""
    if job.spec.is_elastic:
        return "an elastic job gives up hardware by being resized"
    if not all(task.site.suspends for task in job.attempts[-1].tasks if task.site):
        is_old = not (job.spec.driver or job.spec.launcher)
        return "an earlier release started it" if is_old else f"it is a {job.spec.driver_name} job"
    return None


def recent_refusal(job: Job, now: float) -> str | None:
    refusal = job.attempts[-1].refusal
    return refusal[1] if refusal and now < refusal[0] + RETRY_SECONDS else None


def protected_until(job: Job, settings: Settings) -> float | None:
    """When a running job may first be restarted; None if it is not to be restarted at all."""
    attempt = job.attempt
    if not job.spec.is_restartable or loses_work(job) or not attempt or attempt.started_at is None:
        return None
    minimum = settings.min_run_seconds
    if settings.min_run_startups:
        startup = max(earlier.startup_seconds or 0.0 for earlier in job.attempts)
        minimum = max(minimum, settings.min_run_startups * startup)
    if not (attempt.resumed or job.spec.resumes):
        # With no sign that the job resumes, its runs must grow until one is long enough to finish.
        minimum = max(minimum, 2 * attempt.ran_before)
    return attempt.started_at + attempt.suspended_before + minimum


def _is_under_way(job: Job) -> bool:
    return job.state is State.RUNNING and not any(task.outcome for task in job.attempts[-1].tasks)


def _may_interrupt(job: Job, settings: Settings, now: float) -> bool:
    until = protected_until(job, settings)
    return until is not None and now >= until and _is_under_way(job)


def has_little_to_lose(job: Job, now: float) -> bool:
    return saves(job) or job.attempts[-1].run_seconds(now) < MOST_WASTE_SECONDS


def may_restart(job: Job, settings: Settings, now: float) -> bool:
    is_due = job.spec.preemptible and _may_interrupt(job, settings, now)
    return is_due and has_little_to_lose(job, now)


def may_resize(job: Job, settings: Settings, now: float) -> bool:
    return job.spec.is_resizable and _may_interrupt(job, settings, now)


def would_be_suspended(job: Job, now: float) -> bool:
    """Whether a running job gives way by suspension, if it gives way."""
    return not (saves(job) or unsuspendable(job) or recent_refusal(job, now))


def suspendable_from(job: Job, settings: Settings, copy_seconds: float) -> float:
    """Each turn lasts several times as long as the copying of GPU memory that ends it."""
    attempt = job.attempts[-1]
    minimum = max(settings.min_run_seconds, settings.min_run_startups * copy_seconds)
    return (attempt.rebooked_at or attempt.started_at or attempt.placed_at) + minimum


def may_preempt(job: Job, settings: Settings, nodes: Mapping[str, NodeInfo], now: float) -> bool:
    """Whether the job may give way now: as `would_be_suspended` says, or else by a restart."""
    if job.state is not State.RUNNING or not job.spec.preemptible:
        return False
    if job.spec.resumes or not would_be_suspended(job, now):
        return may_restart(job, settings, now)
    copy_seconds = suspended.copy_seconds(job, nodes)
    return _is_under_way(job) and now >= suspendable_from(job, settings, copy_seconds)

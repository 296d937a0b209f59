"""When a job may be preempted or resized. These rules bind all policies, so each job ends."""

from mlsched.model.job import Job, State
from mlsched.model.settings import Settings


def loses_work(job: Job) -> bool:
    """Whether the job has ever restarted without making use of its earlier progress."""
    return not job.spec.resumes and any(attempt.resumed is False for attempt in job.attempts)


def protected_until(job: Job, settings: Settings) -> float | None:
    """The end of a running job's minimum run; None if it is not to be interrupted at all."""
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
    return attempt.started_at + minimum


def _may_interrupt(job: Job, settings: Settings, now: float) -> bool:
    until = protected_until(job, settings)
    if job.state is not State.RUNNING or until is None or now < until:
        return False
    return not any(task.outcome for task in job.attempts[-1].tasks)  # else it is finishing


def may_preempt(job: Job, settings: Settings, now: float) -> bool:
    return job.spec.preemptible and _may_interrupt(job, settings, now)


def may_resize(job: Job, settings: Settings, now: float) -> bool:
    return job.spec.is_resizable and _may_interrupt(job, settings, now)

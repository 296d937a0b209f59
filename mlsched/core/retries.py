"""Whether a job whose attempt went wrong may run again."""

from mlsched.model.job import Job, Reason
from mlsched.model.settings import Settings

LOST = (Reason.NODE_LOST, Reason.SUPERVISOR_LOST)
RETRIED = (*LOST, Reason.EXIT_CODE, Reason.OUT_OF_MEMORY, Reason.TIME_LIMIT, Reason.LAUNCH_FAILED)
#: A preemptible job survives this many losses of its node without using up retries.
#: The bound is for a job that itself brings nodes down.
FREE_LOSSES = 10
LONGEST_DELAY_SECONDS = 600.0
#: A service that has run this long before it fails starts its count of retries afresh.
STEADY_SECONDS = 60.0


def is_free(job: Job, reason: Reason | None) -> bool:
    return reason in LOST and job.spec.preemptible and job.losses < FREE_LOSSES


def may_run_again(job: Job, reason: Reason | None) -> bool:
    if job.spec.service and not job.port and reason not in LOST:
        return False  # it has never answered, so its model or its options are wrong
    return is_free(job, reason) or (reason in RETRIED and job.retries_used < job.spec.retries)


def delay_seconds(job: Job, settings: Settings) -> float:
    return min(
        LONGEST_DELAY_SECONDS, settings.retry_delay_seconds * 2.0 ** min(job.retries_used, 30)
    )

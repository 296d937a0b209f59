"""Why an attempt ended, and whether its job may run again."""

from typing import NamedTuple

from mlsched.model.job import Attempt, Job, Outcome, Reason
from mlsched.model.settings import Settings

LOST = (Reason.NODE_LOST, Reason.SUPERVISOR_LOST)
RETRIED = (*LOST, Reason.EXIT_CODE, Reason.OUT_OF_MEMORY, Reason.TIME_LIMIT, Reason.LAUNCH_FAILED)
#: A preemptible job survives this many losses of its node without using up retries.
#: The bound is for a job that itself brings nodes down.
FREE_LOSSES = 10
LONGEST_DELAY_SECONDS = 600.0
#: A persistent job that has run this long before it fails has its retry count reset.
STEADY_SECONDS = 60.0
_INTERRUPTIONS = (Reason.PREEMPTED, Reason.RESIZED)


def uses_no_retry(job: Job, reason: Reason | None) -> bool:
    return reason in LOST and job.spec.preemptible and job.losses < FREE_LOSSES


def may_run_again(job: Job, reason: Reason | None) -> bool:
    if job.spec.persistent and not job.port and reason not in LOST:
        return False  # it has never been ready, so its options are probably wrong
    return uses_no_retry(job, reason) or (reason in RETRIED and job.retries_used < job.spec.retries)


def delay_seconds(job: Job, settings: Settings) -> float:
    return min(
        LONGEST_DELAY_SECONDS, settings.retry_delay_seconds * 2.0 ** min(job.retries_used, 30)
    )


class Verdict(NamedTuple):
    reason: Reason | None
    message: str | None
    exit_code: int | None


def nothing_ran(attempt: Attempt) -> bool:
    outcomes = (task.outcome for task in attempt.tasks)
    return attempt.at_barrier or all(each and each.reason is Reason.DECLINED for each in outcomes)


def judge(job: Job, attempt: Attempt) -> Verdict:
    culprit = attempt.culprit or attempt.tasks[0]
    cause = culprit.outcome or Outcome()
    reason = _reason(attempt, cause.reason)
    if reason is Reason.LAUNCH_FAILED and cause.reason is not reason:
        culprit = next((task for task in attempt.tasks if task.site is None), culprit)
        cause = Outcome(
            None, reason, (culprit.outcome and culprit.outcome.message) or "did not start"
        )
    message = cause.message if reason is cause.reason else None
    if message and len(attempt.tasks) > 1 and not attempt.at_barrier:
        index = attempt.tasks.index(culprit)
        name = f" ({job.spec.graph[index].name})" if job.spec.graph else ""
        message = f"rank {index}{name} on {culprit.allocation.node}: {message}"
    return Verdict(reason, message, cause.exit_code)


def _reason(attempt: Attempt, seen: Reason | None) -> Reason | None:
    stop = attempt.stop
    if stop in (Reason.DIVERGED, Reason.REQUEUED):
        return stop
    if seen is not None and stop is Reason.CANCELLED:
        return stop
    if nothing_ran(attempt) and seen in (Reason.DECLINED, Reason.NODE_LOST):
        return Reason.DECLINED if stop in (None, Reason.PEER_FAILED) else stop
    if seen is Reason.DECLINED or (stop is Reason.PEER_FAILED and seen in (None, stop)):
        # Some of its tasks have run, so it cannot go back to the queue as if none had.
        return stop if stop in _INTERRUPTIONS else Reason.LAUNCH_FAILED
    if seen in _INTERRUPTIONS:
        # The node's word alone never reruns a job.
        return stop if stop and stop is not Reason.PEER_FAILED else Reason.NODE_LOST
    return None if seen is Reason.WORKERS_DONE else seen

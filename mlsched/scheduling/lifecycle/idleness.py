"""Jobs that hold hardware and do nothing: flagging them, lending their hardware out, ending them.

A job that is suspended for being idle is dormant. It is held until its owner returns, or until
nobody needs its hardware. Only its own `--idle-timeout` ends it.
"""

from itertools import islice

from mlsched.model.job import Job, Reason, State, Usage
from mlsched.model.settings import Settings
from mlsched.scheduling.lifecycle import eviction, suspension, transitions
from mlsched.scheduling.resources import placing
from mlsched.scheduling.state import ClusterState
from mlsched.scheduling.view import View
from mlsched.spec.notifications import is_http

#: Waking a job takes CPU time, which is no sign of work.
_WAKING_SECONDS = 10.0
#: Long enough for the waiting jobs to take a dormant job's hardware.
_LEAST_DORMANT_SECONDS = 60.0
_TOLD_AGAIN_SECONDS = 86400.0
_CLASSES_TRIED = 50


def timeout_seconds(job: Job, settings: Settings) -> float | None:
    """The cluster's timeout spares jobs without GPUs, many of which only wait for other jobs."""
    of_cluster = settings.idle_timeout_seconds if job.spec.gpus else None
    return job.spec.idle_timeout_seconds or of_cluster or None


def _flag_seconds(job: Job, settings: Settings) -> float:
    """At half the timeout, so that its owner has time to return."""
    timeout = timeout_seconds(job, settings)
    return min(settings.idle_after_seconds, timeout / 2) if timeout else settings.idle_after_seconds


def _idle_seconds(state: ClusterState, job: Job, now: float) -> float:
    """How long the nodes have seen all the job's tasks do nothing, since it was last woken."""
    seconds = [_awake_seconds(job, now)]
    for task in (task for task in job.attempts[-1].tasks if task.outcome is None):
        node = state.node_infos[task.allocation.node].node
        usage = node.reading.tasks.get(task.key) if state.is_up(node, now) else None
        seconds.append(usage.idle_seconds if usage else 0.0)
    return min(seconds)


def _awake_seconds(job: Job, now: float) -> float:
    attempt = job.attempts[-1]
    return now - (attempt.rebooked_at or attempt.placed_at)


def note_usage(state: ClusterState, job: Job, usage: Usage, at: float) -> None:
    """Flag the job as idle, or take the flag off, after a reading of one of its tasks."""
    if job.state is not State.RUNNING or job.spec.persistent:
        return
    is_long = usage.idle_seconds >= _flag_seconds(job, state.settings)
    if is_long and job.id not in state.idle:
        _flag_if_idle(state, job, at)
    elif not is_long and job.id in state.idle:
        has_woken = job.attempts[-1].resumptions > 0
        if not has_woken or _awake_seconds(job, at) - usage.idle_seconds > _WAKING_SECONDS:
            _unflag(state, job)


def _flag_if_idle(state: ClusterState, job: Job, at: float) -> None:
    attempt, settings = job.attempts[-1], state.settings
    if (seconds := _idle_seconds(state, job, at)) < _flag_seconds(job, settings):
        return
    attempt.idle_since, state.idle[job.id] = at - seconds, job
    state.touch_job(job)
    told_at = attempt.idle_told_at
    is_news = job.spec.idle_timeout_seconds or not told_at or at - told_at > _TOLD_AGAIN_SECONDS
    if is_news and (target := _whom_to_tell(state, job)):
        attempt.idle_told_at = at
        state.changes.idle_notices.append((job.id, target))


def _whom_to_tell(state: ClusterState, job: Job) -> str | None:
    """A program that takes a call to mean the job's end gets none unless the job has a timeout."""
    spec, settings = job.spec, state.settings
    if spec.webhook and (spec.idle_timeout_seconds or (spec.gpus and not is_http(spec.webhook))):
        return spec.webhook
    if (spec.gpus or spec.idle_timeout_seconds) and settings.mail_url and settings.mail_domain:
        return f"{state.roster.account(job.user) or job.user}@{settings.mail_domain}"
    return None


def _unflag(state: ClusterState, job: Job) -> None:
    job.attempts[-1].idle_since = None
    state.idle.pop(job.id, None)
    state.touch_job(job)


def owner_returned(state: ClusterState, job: Job) -> None:
    if job.id in state.idle:
        _unflag(state, job)
    if job.is_dormant:
        _release(state, job)


def _release(state: ClusterState, job: Job) -> None:
    job.held = job.is_dormant = False
    if job.state is State.SUSPENDED:
        state.enqueue(job)
    state.rankings.ask(job.id)
    state.touch_job(job)


def review(state: ClusterState, now: float) -> None:
    """Suspend or end the jobs whose timeouts are over, and wake those that need not sleep."""
    due = [job for job in state.idle.values() if _is_due(state, job, now)]
    for job in _wanted_by_others(state, due, now):
        job.held = job.is_dormant = True
        suspension.suspend(state, job, now)
    for job in due:
        own = job.spec.idle_timeout_seconds
        if own and job.state is State.RUNNING and _idle_seconds(state, job, now) >= own:
            transitions.request_stop(state, job, Reason.IDLE)
    for job in [job for job in state.suspended.values() if job.is_dormant]:
        has_slept = now - (job.attempts[-1].suspended_at or now) >= _LEAST_DORMANT_SECONDS
        if has_slept and placing.place(job, state.capacity(now).copy(), placing.first_fit):
            _release(state, job)  # it may only have been waiting for something


def _is_due(state: ClusterState, job: Job, now: float) -> bool:
    """A job that was woken without its owner, and still does nothing, is soon due again."""
    timeout, since = timeout_seconds(job, state.settings), job.attempts[-1].idle_since
    if not (timeout and since and job.state is State.RUNNING and now - since >= timeout):
        return False
    return _idle_seconds(state, job, now) >= min(timeout, 2 * _WAKING_SECONDS)


def _wanted_by_others(state: ClusterState, due: list[Job], now: float) -> list[Job]:
    """Those of the jobs that can be suspended, and whose hardware lets a waiting job start."""
    able = [j for j in due if not (eviction.unsuspendable(j) or eviction.recent_refusal(j, now))]
    if not (able and state.queue):
        return []
    view = View(state, now)
    present, freed = view.capacity(), view.capacity()
    for job in state.stopping.values():  # what these free is enough for some
        placing.vacate(job, present)
        placing.vacate(job, freed)
    for job in able:
        placing.vacate(job, freed, suspends=True)
    for _, waiting in islice(view.queued(closed := set[str]()), _CLASSES_TRIED + len(able)):
        if found := placing.place(waiting, present, placing.first_fit):
            placing.book(waiting, found, freed)
        elif not placing.place(waiting, freed, placing.first_fit):
            closed.add(waiting.job_class or "")
    return [job for job in able if not placing.can_stay(job, freed)]

"""Jobs of several tasks: all start or none does, and they end together.

The tasks wait at a barrier until every node confirms that it is ready. No command has run by then,
so a gang that does not come together goes back to the queue as if nothing had happened.
"""

from mlsched.model.job import Attempt, Job, Outcome, Reason, Task
from mlsched.model.messages import Evidence
from mlsched.scheduling.lifecycle import assignments, node_health, transitions
from mlsched.scheduling.state import ClusterState

#: After the barrier, starting may take this many times `gang_timeout`, to unpack snapshots.
_STARTING = 3
#: How long servers may go on after the last worker has succeeded.
LINGER_SECONDS = 10.0


def task_ready(state: ClusterState, job: Job, task: Task) -> None:
    attempt = job.attempts[-1]
    if attempt.at_barrier and not task.ready:
        task.ready = True
        attempt.at_barrier = attempt.stop is not None or not all(
            each.ready for each in attempt.tasks
        )
        state.touch_job(job)
        assignments.assign(state, job, attempt.tasks if not attempt.at_barrier else [task])


def check(state: ClusterState, now: float, watching_since: float) -> None:
    timeout = state.settings.gang_timeout_seconds
    for job in list(state.gangs.values()):
        attempt = job.attempts[-1]
        waited = now - state.lag_seconds - max(attempt.placed_at, watching_since)
        if attempt.at_barrier:
            if waited > timeout:
                _roll_back(state, job, now)
        elif attempt.stop is None:
            workers = attempt.tasks[: job.spec.workers]
            if waited > (1 + _STARTING) * timeout and not all(
                t.site or t.outcome for t in attempt.tasks
            ):
                transitions.request_stop(state, job, Reason.PEER_FAILED)
            elif _only_lingers(attempt, workers, now):
                transitions.request_stop(state, job, Reason.WORKERS_DONE)


def _only_lingers(attempt: Attempt, workers: list[Task], now: float) -> bool:
    """Whether only servers are left, or only tasks that cannot notice the early stop."""
    order = attempt.early_order
    if order and not order.signals:
        askers = [task for task in workers if Evidence.ASKS in task.notes.evidence]
        workers = askers or workers
    return all(t.ended_at is not None and now - t.ended_at > LINGER_SECONDS for t in workers)


def _roll_back(state: ClusterState, job: Job, now: float) -> None:
    tasks = [task for task in job.attempts[-1].tasks if task.outcome is None]
    late = sorted({task.allocation.node for task in tasks if not task.ready})
    for name in late:
        node_health.note_launch(
            state, state.node_infos[name], "it did not get ready for a gang", now
        )
    message = f"{', '.join(late)} did not get ready, so none of its tasks was started"
    for task in tasks:
        transitions.task_ended(state, job, task, Outcome(None, Reason.DECLINED, message), now)

"""The life of a job: every change of its state happens here."""

from mlsched.core.state import ClusterState
from mlsched.model import ids
from mlsched.model.job import Assignment, Attempt, Job, Outcome, Reason, Site, State, Task
from mlsched.model.plan import Start

FAMILY_MEMORY = 20
#: Whoever cancels has no use for a checkpoint, unless the job's own `--grace` says otherwise.
CANCEL_GRACE_SECONDS = 5.0

_ENDS = {State.SUCCEEDED, State.FAILED, State.CANCELLED}
_TRANSITIONS = {
    State.QUEUED: {State.STARTING, State.FAILED, State.CANCELLED},
    State.STARTING: {State.RUNNING, State.STOPPING, State.QUEUED, *_ENDS},
    State.RUNNING: {State.STOPPING, State.QUEUED, *_ENDS},
    State.STOPPING: {State.STOPPING, State.QUEUED, *_ENDS},
}
_STATE_AFTER = {
    None: State.SUCCEEDED,
    Reason.CONVERGED: State.SUCCEEDED,
    Reason.TARGET: State.SUCCEEDED,
    Reason.CANCELLED: State.CANCELLED,
    Reason.PREEMPTED: State.QUEUED,
    Reason.DECLINED: State.QUEUED,
}


def _move(state: ClusterState, job: Job, to: State) -> None:
    if to not in _TRANSITIONS.get(job.state, ()):
        raise AssertionError(f"{job.id} cannot go from {job.state} to {to}: {job.attempts}")
    if job.id in state.queue:
        state.queue.remove(job)
    job.state = to
    if to is State.QUEUED:
        state.queue.add(job)
    state.touch_job(job)


def _assign(state: ClusterState, job: Job, attempt: Attempt) -> None:
    """Bring up to date what the attempt's nodes are told to run."""
    grace = job.spec.grace_seconds
    if grace is None:
        grace = state.settings.grace_seconds
        if attempt.stop is Reason.CANCELLED:
            grace = min(grace, CANCEL_GRACE_SECONDS)
    for task in attempt.tasks:
        if task.outcome is None:
            state.changes.assignments[task.allocation.node, task.key] = Assignment(
                key=task.key,
                spec=job.spec,
                cpus=task.cpus,
                gpu_uuids=task.gpu_uuids,
                grace_seconds=grace,
                last_step=job.progress.step or 0,
                started=task.site is not None,
                stop=attempt.stop,
            )


def admit(state: ClusterState, job: Job) -> None:
    state.jobs[job.id] = job
    state.queue.add(job)
    state.touch_job(job)


def start(state: ClusterState, decision: Start, now: float) -> None:
    job = state.jobs[decision.job]
    attempt = Attempt(len(job.attempts) + 1, now, [], backfilled=decision.backfilled)
    for index, allocation in enumerate(decision.allocations):
        ledger = state.ledgers[allocation.node]
        node = ledger.node.spec
        gpus = list({node.gpus[s].uuid: node.gpus[s] for s in allocation.gpu_slots}.values())
        task = Task(
            key=ids.task_key(job.id, attempt.number, index),
            allocation=allocation,
            cpus=tuple(sorted({node.cpus[slot].cpu for slot in allocation.cpu_slots})),
            gpus=tuple(gpu.index for gpu in gpus),
            gpu_uuids=tuple(gpu.uuid for gpu in gpus),
        )
        attempt.tasks.append(task)
        ledger.book(task.key, allocation)
        state.touch_node(ledger)
    job.attempts.append(attempt)
    state.active[job.id] = job
    _move(state, job, State.STARTING)
    _assign(state, job, attempt)


def task_started(state: ClusterState, job: Job, task: Task, site: Site, at: float) -> None:
    attempt = job.attempts[-1]
    task.site = site
    if attempt.started_at is None:
        attempt.started_at = max(at, attempt.placed_at)
    if job.state is State.STARTING and all(each.site for each in attempt.tasks):
        _move(state, job, State.RUNNING)
    state.touch_job(job)
    _assign(state, job, attempt)


def request_stop(state: ClusterState, job: Job, reason: Reason) -> None:
    """Ask the running attempt to end. A final reason replaces a preemption; a cancel, any other."""
    attempt = job.attempts[-1]
    if attempt.stop is reason:
        return
    if attempt.stop in (None, Reason.PREEMPTED, Reason.DECLINED) or reason is Reason.CANCELLED:
        attempt.stop = reason
        _move(state, job, State.STOPPING)
        _assign(state, job, attempt)


def task_ended(state: ClusterState, job: Job, task: Task, outcome: Outcome, at: float) -> None:
    attempt = job.attempts[-1]
    ledger = state.ledgers[task.allocation.node]
    task.outcome = outcome
    ledger.release(task.key)
    state.touch_node(ledger)
    state.touch_job(job)
    state.changes.assignments[ledger.name, task.key] = None
    if outcome.saved_state:
        job.storage = ledger.node.spec.storage
    outcomes = [each.outcome for each in attempt.tasks if each.outcome]
    if len(outcomes) < len(attempt.tasks):
        if outcome.reason and not attempt.stop:
            request_stop(state, job, outcome.reason)
        return
    attempt.finished_at = max(at, attempt.started_at or attempt.placed_at)
    del state.active[job.id]
    cause = next((each for each in outcomes if each.reason), outcome)
    reason = _final_reason(attempt, cause.reason)
    if _STATE_AFTER.get(reason) is State.QUEUED:
        _move(state, job, State.QUEUED)
    else:
        job.exit_code = cause.exit_code
        message = cause.message if reason is cause.reason else None
        finish(state, job, reason, attempt.finished_at, message)


def _final_reason(attempt: Attempt, seen: Reason | None) -> Reason | None:
    """Square what the node saw with what the scheduler had asked for."""
    if attempt.stop is Reason.DIVERGED:
        return Reason.DIVERGED
    if seen is Reason.DECLINED:
        return attempt.stop or seen
    if seen is Reason.PREEMPTED:
        # The node's word alone never reruns a job.
        return attempt.stop or Reason.NODE_LOST
    if seen is not None and attempt.stop is Reason.CANCELLED:
        return Reason.CANCELLED
    return seen


def finish(
    state: ClusterState, job: Job, reason: Reason | None, at: float, message: str | None = None
) -> None:
    _move(state, job, _STATE_AFTER.get(reason, State.FAILED))
    job.reason, job.message, job.finished_at = reason, message, at
    if reason is Reason.DIVERGED:
        job.message = f"{job.spec.metric} was not a finite number several times in a row"
    state.jobs.pop(job.id, None)
    if job.state is State.SUCCEEDED:
        runs = [*state.families.get(job.family, ()), job.run_seconds(at)][-FAMILY_MEMORY:]
        state.families[job.family] = state.changes.families[job.family] = runs

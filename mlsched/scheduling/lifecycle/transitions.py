"""The life of a job: every change of its state happens here."""

import heapq
from statistics import fmean

from msgspec.structs import replace

from mlsched.model import ids, ports, wording
from mlsched.model.arrays import ArrayRecord
from mlsched.model.job import (
    EARLY_STOPS,
    RULE_STOPS,
    Allocation,
    Attempt,
    Job,
    Outcome,
    Reason,
    Site,
    State,
    Task,
)
from mlsched.model.plan import Start
from mlsched.scheduling.lifecycle import dependencies, eviction, gpu_memory, history, outcomes
from mlsched.scheduling.lifecycle.assignments import assign
from mlsched.scheduling.lifecycle.outcomes import judge, nothing_ran
from mlsched.scheduling.predict import halving
from mlsched.scheduling.resources import accounts
from mlsched.scheduling.resources.node_info import type_of
from mlsched.scheduling.state import ClusterState

_ENDS = {State.SUCCEEDED, State.FAILED, State.CANCELLED}
_TRANSITIONS = {
    State.QUEUED: {State.STARTING, *_ENDS},
    State.STARTING: {State.RUNNING, State.STOPPING, State.QUEUED, *_ENDS},
    State.RUNNING: {State.STOPPING, State.QUEUED, *_ENDS},
    State.STOPPING: {State.STOPPING, State.RUNNING, State.SUSPENDED, State.QUEUED, *_ENDS},
    State.SUSPENDED: {State.STARTING, State.STOPPING, State.QUEUED, *_ENDS},
}
_STATE_AFTER = {
    **dict.fromkeys((None, *EARLY_STOPS), State.SUCCEEDED),
    Reason.CANCELLED: State.CANCELLED,
    Reason.IDLE: State.CANCELLED,
    Reason.PREEMPTED: State.QUEUED,
    Reason.RESIZED: State.QUEUED,
    Reason.REQUEUED: State.QUEUED,
    Reason.DECLINED: State.QUEUED,
}
_CLOCK_JUMP_SECONDS = 60.0
#: Keeps a script that always requeues itself from spinning.
_REQUEUE_SECONDS = 1.0


def move(state: ClusterState, job: Job, to: State) -> None:
    if to not in _TRANSITIONS.get(job.state, ()):
        raise AssertionError(f"{job.id} cannot go from {job.state} to {to}: {job.attempts}")
    if job.id in state.queue:
        state.queue.remove(job)
    state.overdue.discard(job.id)
    job.state = to
    for index, listed in (state.stopping, State.STOPPING), (state.suspended, State.SUSPENDED):
        if to is listed:
            index[job.id] = job
        else:
            index.pop(job.id, None)
    if to.is_waiting:
        state.enqueue(job)
    state.touch_job(job)


def admit(state: ClusterState, job: Job) -> None:
    state.jobs[job.id] = job
    if job.spec.is_elastic:
        state.elastic[job.id] = job
    if job.spec.persistent:
        state.persistent[job.id] = job
    if array := state.array_of(job):
        array.unfinished[job.id] = job
    state.counter(job.user).unfinished += 1
    state.lengths.add(job)
    state.enqueue(job)
    state.touch_job(job)


def release_delayed(state: ClusterState, now: float) -> list[Job]:
    """Put back in the queue the jobs whose wait before a retry is over."""
    due = []
    while state.delayed and state.delayed[0][0] <= now:
        if job := state.jobs.get(heapq.heappop(state.delayed)[1]):
            job.not_before = None
            state.enqueue(job)
            state.touch_job(job)
            due.append(job)
    return due


def start(state: ClusterState, decision: Start, now: float, model: str | None) -> None:
    job = state.jobs[decision.job]
    job.placements += 1
    job.message = None
    attempt = Attempt(now, [], backfilled=decision.backfilled, model=model)
    attempt.worker_seconds_before = job.worker_seconds(now)
    if decision.shape:
        job.asked, job.spec = job.spec.shape, job.spec.shaped(decision.shape)
    attempt.workers, attempt.port = job.spec.workers, ports.choose(state.ports, job.spec, now)
    attempt.at_barrier = len(decision.allocations) > 1
    state.ports.update(ports.of(attempt.port, job.spec))
    attempt.ran_before, attempt.waited_before = job.run_seconds(now), job.waited_seconds(now)
    weights, cards_mib = list[float](), list[int]()
    for index, allocation in enumerate(decision.allocations):
        node_info = state.node_infos[allocation.node]
        node = node_info.node.spec
        gpus = list({node.gpus[s].uuid: node.gpus[s] for s in allocation.gpu_slots}.values())
        # One that books nothing shares the core that is given out last.
        cpus = {node.cpus[slot].cpu for slot in allocation.cpu_slots or (-1,)}
        task = Task(
            key=ids.task_key(job.id, job.placements, index),
            allocation=allocation,
            cpus=tuple(sorted(cpus)),
            gpus=tuple(gpu.index for gpu in gpus),
            gpu_uuids=tuple(gpu.uuid for gpu in gpus),
            account=state.roster.account(job.user) if node.is_root else None,
            on_root_node=node.is_root,
        )
        attempt.tasks.append(task)
        attempt.cores += len(allocation.cpu_slots)
        attempt.memory_excess += accounts.memory_excess(allocation, node)
        if allocation.gpu_slots:
            weight = accounts.gpu_weight(allocation, node, state.gpu_types)
            weights += [weight / len(allocation.gpu_slots)]
            attempt.gpus += weights[-1] * accounts.gpu_share(allocation, node_info)
            cards_mib += [node.gpus[slot].mem_mib for slot in allocation.gpu_slots]
        node_info.book(task.key, allocation)
        state.touch_node(node_info)
    if weights:
        attempt.gpu_type = type_of(decision.allocations, state.node_infos) or ""
        attempt.gpu_weight, attempt.card_mib = fmean(weights), min(cards_mib)
    job.attempts.append(attempt)
    state.activate(job)
    state.rankings.ask(job.id)
    move(state, job, State.STARTING)
    assign(state, job, attempt.tasks)


def task_started(state: ClusterState, job: Job, task: Task, site: Site, at: float) -> None:
    attempt = job.attempts[-1]
    task.site, attempt.at_barrier = site, False
    if attempt.started_at is None:
        attempt.started_at = max(at, attempt.placed_at)
    if job.state is State.STARTING and all(each.site for each in reversed(attempt.tasks)):
        move(state, job, State.RUNNING)
    state.touch_job(job)
    assign(state, job, [task])
    if state.dependants:
        dependencies.note_start(state, job)


def set_batch(state: ClusterState, job: Job, batch: int) -> None:
    job.spec = job.spec.shaped(job.spec.shape._replace(batch=batch))
    state.touch_job(job)
    assign(state, job, job.attempts[-1].tasks[:1])


def request_stop(state: ClusterState, job: Job, reason: Reason) -> None:
    """Ask the running attempt to end. A final reason replaces a preemption; a cancel, any other."""
    attempt = job.attempts[-1]
    if attempt.stop is reason:
        return
    if (
        attempt.stop in (None, Reason.PREEMPTED, Reason.RESIZED, Reason.DECLINED)
        or reason is Reason.CANCELLED
        or (reason, attempt.stop) == (Reason.REQUEUED, Reason.PEER_FAILED)
    ):
        attempt.stop = reason
        move(state, job, State.STOPPING)
        assign(state, job, attempt.tasks)


def resume_after_stop(state: ClusterState, job: Job) -> None:
    """Resume a job that has more to do after an early stop, such as evaluation or more training."""
    attempt = job.attempts[-1]
    attempt.stop = None
    move(state, job, State.RUNNING)
    assign(state, job, attempt.tasks)
    if any(_has_failed(task.outcome) for task in attempt.tasks if task.outcome):
        request_stop(state, job, Reason.PEER_FAILED)


def _has_failed(outcome: Outcome) -> bool:
    return outcome.reason not in (None, *EARLY_STOPS)


def task_ended(state: ClusterState, job: Job, task: Task, outcome: Outcome, at: float) -> None:
    attempt = job.attempts[-1]
    node_info = state.node_infos[task.allocation.node]
    task.outcome, task.ended_at = outcome, at
    node_info.release(task.key)
    assign(state, job, _hand_over_cache(state, job, task))
    state.touch_node(node_info)
    state.touch_job(job)
    state.changes.assignments[node_info.name, task.key] = None
    if outcome.saved_state and (index := ids.split_task_key(task.key)[2]):
        job.task_storage[index] = node_info.node.spec.storage
    elif outcome.saved_state:
        job.storage = node_info.node.spec.storage
    if all(each.outcome for each in reversed(attempt.tasks)):
        last = max(each.ended_at or at for each in attempt.tasks)
        alone = len(attempt.tasks) == 1
        _end_attempt(state, job, attempt, end_time(attempt, outcome if alone else Outcome(), last))
    elif _has_failed(outcome) and not attempt.stop:
        request_stop(state, job, Reason.DECLINED if attempt.at_barrier else Reason.PEER_FAILED)


def rebook(state: ClusterState, task: Task, allocation: Allocation) -> None:
    """Change what a running task has booked on its node."""
    node_info = state.node_infos[allocation.node]
    task.allocation = allocation
    node_info.release(task.key)
    node_info.book(task.key, allocation)
    state.touch_node(node_info)


def _hand_over_cache(state: ClusterState, job: Job, ended: Task) -> list[Task]:
    """Pass an ended task's cache allocation to another task of the job on the same node."""
    for task in job.attempts[-1].tasks if ended.allocation.caches else ():
        if task.outcome is None and task.allocation.node == ended.allocation.node:
            caches = task.allocation.caches + ended.allocation.caches
            rebook(state, task, replace(task.allocation, caches=caches, trial=0))
            ended.allocation = replace(ended.allocation, caches=())
            return [task]
    return []


def end_time(attempt: Attempt, outcome: Outcome, at: float) -> float:
    """When the attempt ended. `at` is late if Redis was slow, so the run's length corrects it."""
    if outcome.run_seconds is not None:
        length = max(0.0, outcome.run_seconds)
        if attempt.started_at is None:  # the news of its start was lost
            attempt.started_at = max(attempt.placed_at, at - length)
        if at < attempt.started_at - _CLOCK_JUMP_SECONDS:  # a clock has jumped meanwhile
            at = attempt.started_at + min(length, attempt.started_at - at)
        at = min(at, attempt.started_at + length)
    return max(at, attempt.started_at or attempt.placed_at)


def _end_attempt(state: ClusterState, job: Job, attempt: Attempt, at: float) -> None:
    attempt.finished_at = at
    if job.is_set_aside or job.is_dormant:
        job.held = job.is_set_aside = job.is_dormant = False
    state.idle.pop(job.id, None)
    if job.id in state.active:
        state.deactivate(job, at)
    state.ports.difference_update(ports.of(attempt.port, job.spec))
    reason, message, exit_code = judge(job, attempt)
    if nothing_ran(attempt):
        job.attempts.pop()
    if attempt.wanted_cores and attempt.run_seconds(at) >= outcomes.STEADY_SECONDS:
        job.retries_used = 0
    if too_small := gpu_memory.note_end(state, job, attempt, reason):
        job.exit_code = exit_code
        finish(state, job, reason, at, f"{message}; {too_small}")
        return
    if outcomes.uses_no_retry(job, reason) or gpu_memory.was_moved_too_far(state, job, reason):
        job.losses += 1
    elif outcomes.may_run_again(job, reason):
        job.not_before = at + outcomes.delay_seconds(job, state.settings)
        job.retries_used += 1
    elif reason is Reason.REQUEUED:
        job.not_before = at + _REQUEUE_SECONDS
    elif _STATE_AFTER.get(reason) is not State.QUEUED:
        job.exit_code = exit_code
        finish(state, job, reason, at, message)
        return
    if job.asked:
        job.spec, job.asked = job.spec.shaped(job.asked), None
    job.message = message
    move(state, job, State.QUEUED)


def finish(
    state: ClusterState, job: Job, reason: Reason | None, at: float, message: str | None = None
) -> None:
    release_dependants(state, _close(state, job, reason, at, message), at)


def array_state(record: ArrayRecord) -> State:
    """The array's state, as seen by the jobs that depend on it."""
    if record.finished_at is None:
        return State.QUEUED
    return State.FAILED if record.has_failures else State.SUCCEEDED


def _close(
    state: ClusterState, job: Job, reason: Reason | None, at: float, message: str | None
) -> dict[str, State]:
    """Finish the job, and return the final states of the job and, if it ended too, its array."""
    move(state, job, _STATE_AFTER.get(reason, State.FAILED))
    job.reason, job.message, job.finished_at = reason, message, at
    if reason is Reason.DIVERGED:
        name = job.progress.shown.name or job.spec.metric
        job.message = f"{name} was not a finite number several times in a row"
    elif reason is Reason.TARGET_UNREACHABLE:
        job.message = f"{job.spec.metric} was not going to reach {job.spec.target:g}"
    elif reason is Reason.TIME_LIMIT and message and not job.spec.is_attached:
        job.message = f"{message}; to go on: mlsched rerun {job.id} --resume --time DURATION"
    elif reason is Reason.IDLE:
        limit = wording.duration(job.spec.idle_timeout_seconds or 0)
        job.message = f"it did nothing for its --idle-timeout of {limit}"
    elif reason is Reason.HALVED:
        job.message = f"{job.spec.metric} was very unlikely to become the best of its sweep"
    last = job.attempts[-1] if job.attempts else None
    if last and last.stopped_for_load and reason and reason in (last.stop, last.early_stop):
        cause = "stopped by its --under-load rule, as the cluster was overloaded"
        job.message = f"{job.message}; {cause}" if job.message else cause
    if reason in RULE_STOPS:
        history.note_saving(state, job, at)
    job.not_before = None
    state.rankings.drop(job.id)
    state.lengths.remove(job, at)
    if job.spec.preemptible and job.attempts and not job.spec.resumes:
        state.lengths.note_habit(job.user, eviction.saves(job))
    state.rerank(state.long_waits.discard(job))
    if state.jobs.pop(job.id, None):
        state.counter(job.user).unfinished -= 1
    state.elastic.pop(job.id, None)
    state.persistent.pop(job.id, None)
    if job.state is State.SUCCEEDED and reason is not Reason.HALVED:
        history.remember(state, job, at)
    ended = {job.id: job.state} | _leave_array(state, job, at)
    if job.spec.webhook and ids.array_of(job.id) in ended:
        state.changes.webhooks.append(job)
    return ended


def _leave_array(state: ClusterState, job: Job, at: float) -> dict[str, State]:
    if not (array := state.array_of(job)):
        return {}
    state.withdraw(job)
    del array.unfinished[job.id]
    name, record = ids.array_of(job.id), array.record
    if job.state is not State.SUCCEEDED and not record.has_failures:
        record.has_failures, state.changes.arrays[name] = True, record
    if job.spec.stop == "halving":
        halving.leave(job, record, job.state is State.SUCCEEDED)
        state.changes.arrays[name] = record
    if array.unfinished:
        return {}
    record.finished_at, record.traces, state.changes.arrays[name] = at, {}, record
    del state.arrays[name]
    return {name: array_state(record)}


def release_dependants(state: ClusterState, ended: dict[str, State], at: float) -> None:
    """Queue the jobs whose dependencies are met, and fail those, transitively, that cannot run."""
    while ended:
        earlier, end = ended.popitem()
        for job, problem in dependencies.note_end(state, earlier, end):
            ended |= _close(state, job, Reason.DEPENDENCY_FAILED, at, problem)

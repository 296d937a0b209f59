"""Acting on a stop rule's verdict. A job is ended as a success only on evidence that it saves."""

from mlsched.model.job import EARLY_STOPS, Attempt, Job, Reason, Task
from mlsched.model.messages import EarlyStop, Evidence, Notes
from mlsched.scheduling.lifecycle import assignments, transitions
from mlsched.scheduling.predict.remaining import total_steps
from mlsched.scheduling.resources.fit import permanent_obstacle
from mlsched.scheduling.state import ClusterState


def _evidence(attempt: Attempt) -> set[Evidence]:
    """The evidence from all tasks together, since one rank saves for all."""
    return {each for task in attempt.tasks for each in task.notes.evidence}


def act(state: ClusterState, job: Job, verdict: Reason | None) -> None:
    attempt, progress = job.attempts[-1], job.progress
    if verdict and verdict not in EARLY_STOPS:
        transitions.request_stop(state, job, verdict)
        return
    if attempt.is_frozen and not attempt.stop:  # it must run to save, so this waits until it does
        attempt.withheld = attempt.withheld or verdict
        return
    if verdict is Reason.HALVED and attempt.stop:  # already stopping, so it must not be requeued
        transitions.request_stop(state, job, verdict)
        return
    earlier = attempt.early_order
    if attempt.stop or (earlier and earlier.segment == progress.segment):
        return
    # A target stays reached, though later reports may fall short of it.
    verdict = attempt.withheld if attempt.withheld is Reason.TARGET else verdict
    evidence = _evidence(attempt)
    is_waived = job.spec.stop_unsaved or verdict is Reason.HALVED
    attempt.withheld = None if evidence or is_waived else verdict
    signals = Evidence.ASKS not in evidence
    # At the last step, a signal could only interrupt the final save.
    is_finishing = signals and not job.spec.resumes and progress.step == total_steps(job)
    if verdict and not (attempt.withheld or is_finishing):
        attempt.early_stop = verdict
        attempt.early_order = EarlyStop(
            number=earlier.number + 1 if earlier else 1,
            segment=progress.segment,
            signals=signals,
            may_force=is_waived or Evidence.CHECKPOINT in evidence,
        )
        transitions.request_stop(state, job, verdict)


def handle_notes(state: ClusterState, job: Job, task: Task, notes: Notes) -> None:
    attempt, task.notes = job.attempts[-1], notes
    state.touch_job(job)
    assignments.assign(state, job, [task])
    order = attempt.early_order
    if order and attempt.stop in EARLY_STOPS and notes.passed >= order.number:
        transitions.resume_after_stop(state, job)
    elif attempt.withheld:
        act(state, job, attempt.withheld)


def is_overloaded(state: ClusterState, job: Job, now: float) -> bool:
    """Whether most nodes are contended, or a job waits that could run on this one's nodes."""
    if 2 * len(state.contended) > len(state.node_infos):
        return True
    nodes = {task.allocation.node for task in job.attempts[-1].tasks}
    node_infos = [state.node_infos[name] for name in nodes if name in state.capacity(now)]
    for wait in state.waits.values():
        waiting = state.jobs.get(wait.job)
        if waiting is None or wait.replaces or wait.over_quota or wait.job not in state.queue:
            continue
        if not job.spec.gpus and wait.lacks_only_gpus:
            continue
        if any(not permanent_obstacle(waiting, node_info) for node_info in node_infos):
            return True
    return False

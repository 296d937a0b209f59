"""Jobs that wait for other jobs to start or to end."""

from collections.abc import Collection, Iterator

from mlsched.model import ids
from mlsched.model.job import Job, State
from mlsched.model.node import NodeState
from mlsched.scheduling.resources.fit import permanent_obstacle
from mlsched.scheduling.state import ClusterState


def awaited(job: Job, known: Collection[str]) -> list[str]:
    """What the job waits for. Where it has no counterpart in an array, it waits for all of it."""
    spec = job.spec
    if not (spec.element and "same_index" in spec.conditions.values()):
        return list(spec.after)
    counterparts = {each: ids.element_id(each, spec.element.index) for each in spec.after}
    return [
        own if spec.conditions.get(each) == "same_index" and own in known else each
        for each, own in counterparts.items()
    ]


def _waiting_for(state: ClusterState, earlier: str) -> Iterator[Job]:
    jobs = map(state.jobs.get, list(state.dependants.get(earlier, ())))
    return (job for job in jobs if job and earlier in job.awaits)


def follow_outputs(state: ClusterState, job: Job, storage: str | None) -> None:
    """Tie a job to the storage that has an earlier snapshot's outputs, if it can run there."""
    if not storage or job.storage or job.spec.task_count > 1:
        return
    there = (one for one in state.node_infos.values() if one.node.spec.storage == storage)
    if any(one.node.state is NodeState.UP and not permanent_obstacle(job, one) for one in there):
        job.storage = storage


def _meet(state: ClusterState, job: Job, earlier: str) -> None:
    job.awaits = [] if job.spec.after_any else [each for each in job.awaits if each != earlier]
    ended = state.changes.jobs.get(earlier)
    if ended and ended.spec.tree and ended.state.finished and ended.user == job.user:
        follow_outputs(state, job, ended.storage)
    state.touch_job(job)
    if not job.awaits:
        state.enqueue(job)
        state.rankings.ask(job.id)


def has_started(state: ClusterState, job_id: str) -> bool:
    """Whether an unfinished job, or every unfinished job of an array, has started."""
    if array := state.arrays.get(job_id):
        return all(job.started_at is not None for job in reversed(array.unfinished.values()))
    return job_id in state.jobs and state.jobs[job_id].started_at is not None


def release_on_start(state: ClusterState, earlier: str) -> None:
    waiting = [j for j in _waiting_for(state, earlier) if j.spec.conditions.get(earlier) == "start"]
    for job in waiting if waiting and has_started(state, earlier) else ():
        _meet(state, job, earlier)


def note_start(state: ClusterState, job: Job) -> None:
    for earlier in {job.id, ids.array_of(job.id)}:
        release_on_start(state, earlier)


def note_end(state: ClusterState, earlier: str, end: State) -> Iterator[tuple[Job, str]]:
    """Queue the jobs that were only waiting for this. Yield those that can never run, with why."""
    for job in _waiting_for(state, earlier):
        if not (problem := job.spec.unmet(earlier, end is State.SUCCEEDED)):
            _meet(state, job, earlier)
        elif job.spec.after_any and len(job.awaits) > 1:
            job.awaits.remove(earlier)
            state.touch_job(job)
        else:
            yield job, problem
    state.dependants.pop(earlier, None)

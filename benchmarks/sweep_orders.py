"""A sweep of recorded curves under `halving`, in orders that `mlsched replay` does not cover."""

from collections.abc import Sequence

from mlsched.learn.forecasts.real import Task
from mlsched.model.arrays import ArrayRecord
from mlsched.model.events import Sample
from mlsched.model.job import Attempt, Job, Reason, State
from mlsched.model.spec import JobSpec
from mlsched.scheduling.lifecycle.sweeps import MOST_SET_ASIDE
from mlsched.scheduling.predict import halving
from mlsched.scheduling.predict.halving import Standing
from mlsched.scheduling.predict.progress import absorb


def play(task: Task, runs: Sequence[int], at_once: int, may_wait: bool) -> list[int]:
    """The steps that each run takes. With `may_wait`, doubtful ones are set aside."""
    steps = len(task.runs[runs[0]])
    spec = JobSpec(("x",), "", "", "", steps=steps, metric=task.metric, mode=task.mode)  # type: ignore[arg-type]
    jobs = [Job(str(n), "", n, spec, 0, State.RUNNING, attempts=[Attempt(0, [])]) for n in runs]
    array, queue, running, aside = ArrayRecord("", ()), list(jobs), list[Job](), list[Job]()

    def standing(job: Job) -> Standing:
        others = (each.progress.step or 0 for each in (*queue, *running, *aside))
        return halving.standing(job, array, sum(step < (job.progress.step or 0) for step in others))

    while queue or running or aside:
        if not queue:
            queue, aside = [job for job in aside if standing(job) is not Standing.HOPELESS], []
        while queue and len(running) < at_once:
            running.append(queue.pop(0))
        for job in list(running):
            step = int(job.progress.step or 0) + 1
            sample = Sample(step, step, None, float(task.runs[job.number][step - 1]))
            absorb(job, job.attempts[0], [sample])
            found = standing(job) if halving.reaches_rung(job, sample, array) else None
            has_room = len(aside) < MOST_SET_ASIDE and any(not j.progress.step for j in queue)
            if found is Standing.HOPELESS or step == steps:
                job.reason = None if step == steps else Reason.HALVED
                halving.leave(job, array, has_succeeded=True)
                running.remove(job)
            elif found is Standing.DOUBTFUL and may_wait and has_room:
                aside.append(job)
                running.remove(job)
    return [int(job.progress.step or 0) for job in jobs]

"""What `--stop converged` would have done to a job that ran without it."""

from msgspec.structs import replace

from mlsched.model.family import Family
from mlsched.model.job import Job
from mlsched.model.progress import Curve
from mlsched.scheduling.predict import doubts, schedules, stopping, traces
from mlsched.scheduling.predict.outlook import FEWEST_POINTS


def can_replay(job: Job) -> bool:
    progress = job.progress
    is_one_run = not (progress.segment or doubts.doubt(job))
    return is_one_run and len(progress.decisive.points) > FEWEST_POINTS


def stop_of(job: Job, family: Family) -> tuple[float, float] | None:
    """The step at which the rule would have stopped it, and its best value by then.

    It replays the job's stored points, which in a long run are means, beside its family as that is
    now. Of the learning rate it knows only when that was spent.
    """
    progress, curve, spec = job.progress, job.progress.decisive, job.spec
    if not (whole := traces.run_of(job, None)):
        return None
    own = whole.trace().points
    family = replace(family, traces=tuple(t for t in family.traces if t.points != own))
    for count in range(FEWEST_POINTS, len(curve.points)):
        points, step = curve.points[:count], whole.origin + whole.step * count / len(curve.points)
        best = min(points) if spec.mode == "min" else max(points)
        part = Curve(points, curve.stride, last=points[-1], best=best, step=step)
        part.first_step = curve.first_step
        then = replace(progress, training=part, validation=Curve() if whole.is_training else part)
        then.step, then.loss = step, None
        if (schedule := progress.schedule) and not schedules.is_spent(schedule, step):
            then.schedule = replace(schedule, rate=schedule.peak, low_since=None)
        if stopping.verdict("converged", replace(job, progress=then), [], family):
            return step, best
    return None

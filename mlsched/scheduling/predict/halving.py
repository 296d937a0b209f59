"""Asynchronous successive halving (Li et al., MLSys 2020), in the form that stops and never pauses.

A job that comes to a rung goes on only if it is in the best third of those that have come there.
"""

from bisect import bisect_left, bisect_right
from statistics import fmean

from mlsched.model.arrays import ArrayRecord
from mlsched.model.events import Sample
from mlsched.model.job import Job
from mlsched.model.spec import JobSpec
from mlsched.scheduling.predict import curves, doubts

FACTOR = 3


def rung_step(spec: JobSpec, rung: int) -> float | None:
    """The step of a rung, or None past the last. By default they are at 1/9 and 1/3 of the run."""
    first = spec.min_steps or max(1.0, (spec.steps or 0) / FACTOR**2)
    step: float = first * FACTOR**rung
    return step if spec.steps is None or step < spec.steps * (1 - 1e-9) else None


def _loss(job: Job) -> float:
    """The best validation value so far, or else the mean of recent, noisier, training values."""
    curve, mode = job.progress.decisive, job.spec.mode
    if curve is job.progress.validation:
        return (curve.best or 0.0) * (1 if mode == "min" else -1)
    points = curves.as_loss(curve, mode)
    return fmean(points[-max(1, len(points) // 4) :])


def _is_among_the_best(loss: float, losses: list[float]) -> bool:
    """Whether `loss` is in the best third. Of tied jobs that exceed the places, one in three is."""
    places, better = max(1, len(losses) // FACTOR), bisect_left(losses, loss)
    level = bisect_right(losses, loss) - better - 1
    return better + level < places or (better < places and level % FACTOR == 0)


def survives(job: Job, sample: Sample, array: ArrayRecord) -> bool:
    """Record the job at each rung that this absorbed sample reaches. False if it must stop."""
    if sample.validation is not None and not array.validated:
        array.validated, array.rungs = True, []  # training values cannot be compared with these
    if not isinstance(sample.validation if array.validated else sample.training, float | int):
        return True
    if not job.progress.decisive.points or doubts.doubt(job):
        return True
    while (step := rung_step(job.spec, job.rungs)) is not None and sample.step >= step - 1e-9:
        array.rungs += [[] for _ in range(job.rungs + 1 - len(array.rungs))]
        losses, loss = array.rungs[job.rungs], _loss(job)
        losses.insert(bisect_left(losses, loss), loss)
        job.rungs += 1
        is_finishing = job.spec.steps is not None and sample.step >= job.spec.steps
        if not (is_finishing or _is_among_the_best(loss, losses)):
            return False
    return True

"""Jumps: a metric that sits on a plateau and then leaps, as when the learning rate drops.

No forecast from the curve so far can see one coming. Earlier runs of the family can.
"""

from itertools import accumulate
from statistics import median

from msgspec.structs import replace

from mlsched.model.family import Family, Jump
from mlsched.model.job import Job
from mlsched.model.progress import Progress
from mlsched.model.spec import JobSpec
from mlsched.scheduling.predict import curves

#: A leap must exceed this share of the final value, and this many times the noise.
_OF_VALUE = 0.01
_OF_NOISE = 3.0
#: The levels on either side of a point are medians over this share of the curve.
_WINDOW = 0.06
#: A job is left alone for this share of its steps after the jump, so that the rule sees it.
_MARGIN = 0.05
_KEPT = 5


def last_jump(spec: JobSpec, progress: Progress) -> Jump | None:
    points = curves.as_loss(progress.decisive, spec.mode)
    count = len(points)
    width = max(2, round(_WINDOW * count))
    if progress.step is None or count < 4 * width:
        return None
    lowest = list(accumulate(points, min))
    least = _OF_VALUE * abs(lowest[-1])
    for index in range(count - width, 2 * width - 1, -1):
        if max(after := points[index : index + width]) >= lowest[index - 1]:
            continue
        before = median(points[index - width : index])
        earlier = median(points[index - 2 * width : index - width])
        leap = min(before, earlier) - median(after)
        if leap <= max(least, 3 * (earlier - before)):
            continue
        noise = curves.noise(points[max(0, index - 4 * width) : index])
        if leap > _OF_NOISE * noise and median(points[index:]) < before - leap / 2:
            return Jump(spec.metric, progress.step * (index + 1) / count, spec.steps)
    return None


def learn(family: Family, job: Job) -> Family:
    """Record a succeeded job's jump. A job that was stopped early cannot rule out a later jump."""
    if job.reason or not job.progress.decisive.points:
        return family
    return replace(family, jumps=(*family.jumps, last_jump(job.spec, job.progress))[-_KEPT:])


def earliest_stop_step(job: Job, family: Family) -> float:
    """The step before which no plateau counts as the end, since the family has jumped that late."""
    spec = job.spec
    steps = [
        jump.step * (spec.steps / jump.steps if spec.steps and jump.steps else 1)
        for jump in family.jumps
        if jump and jump.metric == spec.metric
    ]
    return max(steps, default=0.0) * (1 + _MARGIN)

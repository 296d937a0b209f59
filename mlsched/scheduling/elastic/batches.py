"""Choosing a global batch size from the gradient noise scale (McCandlish et al., 2018).

The noise scale is low at first and grows as the loss falls, so a larger batch pays later on. The
batch follows it for free, but a new size costs a restart, and is judged by the noise still to come.
"""

import math

from mlsched.model.job import Job
from mlsched.model.spec import Shape
from mlsched.scheduling.predict.remaining import total_steps
from mlsched.scheduling.predict.speed import SpeedModel, gain

#: Batch sizes go up by this ratio, and change only for this much more speed.
_STEP, _NOTABLE = 2**0.5, 1.03
#: A reported noise scale is a mean over the past. It is taken to be this many times as large now.
_LAG = 2.0
#: The noise scale, in smallest batches, of a job that is about to start with extra workers.
_FIRST_GUESS = 16
#: A run that would take no longer than this at its smallest size is sized once for all its phases.
_SHORT_SECONDS = 4000.0
#: Expected noise scales are rounded to powers of this, so that jobs can share their results.
_ROUNDING, _MOST_POWERS = 1.5, 12


def noise_to_come(job: Job, model: SpeedModel) -> float:
    """The noise scale by which to compare sizes. The largest batch is taken to pay in the end."""
    spec, progress = job.spec, job.progress
    if spec.batch_range is None or (progress.noise_scale is None and progress.work_per_step):
        return 0.0
    low, high = spec.batch_range
    now = high if progress.noise_scale is None else max(low, progress.noise_scale)
    work = (total_steps(job) or 0) * (progress.work_per_step or 0)
    share = _SHORT_SECONDS / max(_SHORT_SECONDS, work * model.fitted(spec.least, 1))
    expected = now * max(1.0, high / now) ** share
    return high * _ROUNDING ** min(_MOST_POWERS, round(math.log(expected / high, _ROUNDING)))


def ideal(span: tuple[int, int], noise_scale: float, line: tuple[float, float]) -> int:
    """The batch that makes the most progress, given the seconds for each sample and besides."""
    each, fixed = line
    best = math.sqrt(noise_scale * fixed / max(each, 1e-30))
    return min(max(round(best), span[0]), span[1])


def for_now(job: Job, model: SpeedModel, shape: Shape, nodes: int, is_running: bool) -> int | None:
    """The batch to run with at present. A running job keeps its own unless another is faster."""
    spec, noise_scale = job.spec, job.progress.noise_scale
    if spec.batch_range is None:
        return spec.batch
    low, high = spec.batch_range
    if noise_scale is None:
        if job.progress.work_per_step or shape.workers == spec.least.workers:
            return low
        noise_scale = _FIRST_GUESS * low

    def rate(batch: int) -> float:
        seconds = model.hoped_seconds(shape._replace(batch=batch), nodes)
        return gain(job, batch, _LAG * noise_scale) / seconds

    count = math.ceil(math.log(high / low, _STEP))
    best = max((min(high, round(low * _STEP**step)) for step in range(count + 1)), key=rate)
    own = spec.batch if is_running else None
    return own if own and _NOTABLE * rate(own) >= rate(best) else best

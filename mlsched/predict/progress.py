"""Folding a job's reports into its progress."""

from mlsched.model.events import Sample
from mlsched.model.job import Attempt, Job, Progress
from mlsched.predict import curves

#: A first report gives a speed if it covers this share of the run. Before, start-up swamps it.
_FIRST_GUESS = 0.005


def absorb(job: Job, attempt: Attempt, samples: list[Sample]) -> None:
    if samples and attempt.startup_seconds is None:
        _begin(job, attempt, samples[0])
    spec, progress = job.spec, job.progress
    for sample in samples:
        if sample.training is not None:
            curves.add(progress.training, sample.training, spec.mode)
        if sample.validation is not None:
            curves.add(progress.validation, sample.validation, spec.mode)
        _advance(progress, sample, spec.steps if len(job.attempts) == 1 else None)


def _advance(progress: Progress, sample: Sample, total: int | None) -> None:
    progress.step = sample.step
    if progress.pace_origin is None or sample.step < progress.pace_origin[0]:
        progress.pace_origin = (sample.step, sample.seconds)
        if total and progress.seconds_per_step is None and sample.step >= _FIRST_GUESS * total:
            progress.seconds_per_step = sample.seconds / sample.step
    elif (steps := sample.step - progress.pace_origin[0]) >= 1e-6:
        progress.seconds_per_step = max(0.0, sample.seconds - progress.pace_origin[1]) / steps


def _begin(job: Job, attempt: Attempt, first: Sample) -> None:
    """Note an attempt's first report, which shows whether the job kept its earlier work."""
    earlier = [a for a in job.attempts if a.startup_seconds is not None]
    attempt.startup_seconds = max(0.0, first.seconds)
    if not first.counted or first.epoch is not None:
        attempt.first_position = (first.epoch or 0, 0 if first.counted else first.step)
    job.progress.pace_origin = job.progress.mark = None
    if not earlier:
        return
    positions = [a.first_position for a in earlier if a.first_position is not None]
    if attempt.first_position is not None and positions:
        attempt.resumed = attempt.first_position > positions[-1]
        from_zero = attempt.first_position <= positions[0]
    else:
        from_zero = _back_at_first_loss(job.progress, first)
        attempt.resumed = False if from_zero else None
    if from_zero:
        job.progress = Progress()


def _back_at_first_loss(progress: Progress, first: Sample) -> bool:
    points = progress.training.points
    if len(points) < 2 or not isinstance(first.training, float | int):
        return False
    return abs(first.training - points[0]) < abs(first.training - points[-1])

"""Folding a job's reports into its progress."""

from mlsched.model.events import Sample
from mlsched.model.job import Attempt, Job, Progress, Reason
from mlsched.predict import curves, stopping


def absorb(job: Job, attempt: Attempt, samples: list[Sample]) -> Reason | None:
    """Record reports, and say whether the job's stop rule now applies."""
    if samples and attempt.startup_seconds is None:
        _begin(job, attempt, samples[0])
    spec, progress = job.spec, job.progress
    for sample in samples:
        if sample.training is not None:
            curves.add(progress.training, sample.training, spec.mode)
        if sample.validation is not None:
            curves.add(progress.validation, sample.validation, spec.mode)
        _advance(progress, sample)
    on_validation = progress.decisive is progress.validation
    values = (
        s.validation if on_validation else s.training for s in samples if s.step >= spec.min_steps
    )
    reached = stopping.meets_target(
        spec, progress, [v for v in values if isinstance(v, float | int)]
    )
    return stopping.verdict(spec, progress, reached)


def _advance(progress: Progress, sample: Sample) -> None:
    progress.step = sample.step
    if progress.pace_origin is None or sample.step < progress.pace_origin[0]:
        progress.pace_origin = (sample.step, sample.seconds)
    elif (steps := sample.step - progress.pace_origin[0]) >= 1e-6:
        progress.seconds_per_step = max(0.0, sample.seconds - progress.pace_origin[1]) / steps


def _begin(job: Job, attempt: Attempt, first: Sample) -> None:
    """Note an attempt's first report, which shows whether the job kept its earlier work."""
    earlier = [a for a in job.attempts if a.startup_seconds is not None]
    attempt.startup_seconds = max(0.0, first.seconds)
    if not first.counted or first.epoch is not None:
        attempt.first_position = (first.epoch or 0, 0 if first.counted else first.step)
    job.progress.pace_origin = None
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

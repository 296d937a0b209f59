"""Folding a job's reports into its progress."""

from mlsched.model import metrics
from mlsched.model.events import Reported, Sample
from mlsched.model.job import Attempt, Job
from mlsched.model.progress import Curve, Progress
from mlsched.scheduling.predict import curves, doubts, schedules

#: A first report gives a speed if it covers this share of the run. Before, start-up swamps it.
_FIRST_GUESS = 0.005


def absorb(job: Job, attempt: Attempt, samples: list[Sample]) -> None:
    if samples and attempt.startup_seconds is None:
        _begin(job, attempt, samples[0])
    spec = job.spec
    for sample in samples:
        context = sample.context
        if context.segment != job.progress.segment:
            _start_segment(job, context.segment, context.discards)
            attempt.withheld = None
        progress = job.progress
        progress.doubt, progress.total_steps = context.doubt, context.total_steps
        progress.has_epochs |= sample.epoch is not None
        if progress.redone_until is not None and sample.step > progress.redone_until:
            progress.redone_until = None
        keep = curves.note if context.redone or progress.redone_until else curves.add
        if sample.loss is not None:
            progress.loss = progress.loss or Curve(name="loss")
            curves.note(progress.loss, sample.loss, "min", sample.step)
        if sample.rate is not None and sample.rate >= 0 and keep is curves.add:
            progress.schedule = schedules.follow(progress.schedule, sample.rate, sample.step)
            progress.schedule.is_fixed = sample.is_rate_fixed
        validation = sample.validation
        if validation is not None and context.is_test != progress.validation.is_test:
            if context.is_test and progress.validation.best is not None:
                validation = None
            else:
                progress.validation = Curve(is_test=context.is_test)
        forms = ((progress.training, sample.training), (progress.validation, validation))
        for curve, value in forms:
            if value is not None:
                curve.is_suspect = doubts.is_placeholder(curve, value, spec, progress)
                if not curve.is_suspect:
                    keep(curve, value, spec.mode, sample.step)
        is_first_run = len(job.attempts) == 1 and not progress.segment
        _advance(progress, sample, spec.steps if is_first_run else None)


def note_names(job: Job, reported: Reported) -> None:
    training, validation = job.progress.training, job.progress.validation
    training.name = reported.training_name or training.name
    if validation.is_test == metrics.is_test(job.spec.metric, reported.validation_name):
        validation.name = reported.validation_name or validation.name


def _start_segment(job: Job, segment: int, discards: bool) -> None:
    """Start new curves, as rules judge each training run alone. Only the best values carry over."""
    before = job.progress
    training, validation = (
        Curve(best=None if discards else curve.best, name=curve.name, is_test=curve.is_test)
        for curve in (before.training, before.validation)
    )
    job.progress = Progress(training, validation, segment=segment)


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
    progress = job.progress
    progress.pace_origin = progress.mark = None
    progress.segment = first.context.segment
    if not earlier:
        return
    if not first.counted and first.step < (progress.step or 0) and first.epoch is None:
        progress.redone_until = progress.step
    if first.context.resumed:
        attempt.resumed = True
        if not first.step:  # its earlier runs of training are over
            _start_segment(job, progress.segment, discards=False)
        return
    positions = [a.first_position for a in earlier if a.first_position is not None]
    if attempt.first_position is not None and positions:
        attempt.resumed = attempt.first_position > positions[-1]
        from_zero = attempt.first_position <= positions[0]
    else:
        from_zero = _back_at_first_loss(job.progress, first)
        attempt.resumed = False if from_zero else None
    if from_zero:
        job.progress = Progress(segment=progress.segment)


def _back_at_first_loss(progress: Progress, first: Sample) -> bool:
    points = progress.training.points
    if len(points) < 2 or not isinstance(first.training, float | int):
        return False
    return abs(first.training - points[0]) < abs(first.training - points[-1])

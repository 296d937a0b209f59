"""A run as the forecasts see it, and the traces of other runs beside it. Lower is always better."""

from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from mlsched.model import metrics
from mlsched.model.family import Family
from mlsched.model.job import Job
from mlsched.model.progress import Schedule, Trace
from mlsched.scheduling.predict import curves, doubts
from mlsched.scheduling.predict.remaining import total_not_passed

MOST_POINTS = 64
#: A family keeps its latest traces, and of the older ones those that went furthest.
_LATEST_KEPT, _FURTHEST_KEPT = 8, 4


class Series:
    """Evenly spaced values, read at shares of their length."""

    def __init__(self, points: list[float]) -> None:
        self._count = len(points)
        self._sums = [0.0, *accumulate(points)]
        self._bests = [points[0], *accumulate(points, min)]

    def _between(self, values: list[float], share: float) -> float:
        place = share * self._count
        if (index := int(place)) >= self._count:
            return values[-1]
        return values[index] + (place - index) * (values[index + 1] - values[index])

    def best(self, share: float) -> float:
        return self._between(self._bests, share)

    def mean(self, start: float, end: float) -> float:
        total = self._between(self._sums, end) - self._between(self._sums, start)
        return total / ((end - start) * self._count)


class Run(NamedTuple):
    #: Each is the mean of `stride` reports, and the last ends at `step`.
    points: list[float]
    stride: int
    #: Of a validation curve the best report, and of a training curve the best point.
    best: float
    #: These two count from `origin`, the job's step at which the curve begins.
    step: float
    total: float | None
    origin: float
    series: str
    is_training: bool
    #: The best value that the metric can have, if it is known to have one.
    limit: float | None
    schedule: Schedule | None

    @property
    def share(self) -> float | None:
        return self.step / self.total if self.total else None

    @property
    def scale(self) -> float:
        """What a gain is a share of: the best value, unless a training loss is tending to zero."""
        fall = self.points[0] - self.best if self.is_training else 0.0
        return max(abs(self.best), 0.02 * fall, 1e-30)

    def place_in(self, trace: Trace) -> float:
        """How far along the trace this run is. Above 1, it has gone further than that one did."""
        stretch = trace.total / self.total if trace.total and self.total else 1.0
        return self.step * stretch / trace.step

    def trace(self, has_ended: bool = False) -> Trace:
        """`has_ended` if no rule has stopped it, and it runs no more."""
        points, step = self.points, self.step
        if len(points) > MOST_POINTS:
            whole, count = Series(points), MOST_POINTS
            points = [whole.mean(index / count, (index + 1) / count) for index in range(count)]
        return Trace(
            tuple(float(f"{point:.6g}") for point in points),
            self.best,
            step,
            self.total,
            # A script may end early by a rule of its own, and a quick trial says little.
            has_ended and (self.share or 1) > 0.9,
            self.series,
            max(0.0, self.schedule.changed_at - self.origin) if self.schedule else None,
        )


def run_of(job: Job, total: float | None) -> Run | None:
    """The job's decisive curve, up to its latest whole point. `total` is its last step."""
    spec, curve = job.spec, job.progress.decisive
    step = job.progress.step if curve.step is None else curve.step
    if not curve.points or curve.best is None or step is None:
        return None
    points, is_training = curves.as_loss(curve, spec.mode), curve is job.progress.training
    whole = len(points) * curve.stride
    reports = whole + curve.pending_count
    if curve.first_step is None or curve.first_step >= step or reports < 2:
        gap, origin = max(step, 1e-9) / reports, 0.0
    else:
        gap = (step - curve.first_step) / (reports - 1)
        origin = curve.first_step - gap
    best = min(points)
    # An earlier run of training in this job may hold the best report.
    if not (is_training or job.progress.segment):
        best = curve.best if spec.mode == "min" else -curve.best
    return Run(
        points=points,
        stride=curve.stride,
        best=best,
        step=gap * whole,
        total=max(gap * whole, total - max(0.0, origin)) if total else None,
        origin=origin,
        series=f"{'training' if is_training else 'validation'} {spec.metric} {spec.mode}",
        is_training=is_training,
        limit=_limit(spec.metric, points[0], best) if spec.mode == "max" else None,
        schedule=job.progress.schedule,
    )


def _limit(metric: str, first: float, best: float) -> float | None:
    if not metrics.is_proportion(metric) or best < -100:
        return None
    if best < -1:
        return -100.0
    return -1.0 if first > -0.8 else None  # or else it may be a percentage, at chance


def judged_run(job: Job, family: Family) -> Run | None:
    """The job's run, with its last step where that can be relied on."""
    progress, step, total = job.progress, job.progress.step or 0, total_not_passed(job)
    if total and not (job.spec.steps or progress.has_epochs or progress.validation.points):
        # It may be the total of one epoch, so it must not bring the end near.
        ends = (trace.step for trace in family.traces if trace.is_complete)
        is_sure = total > 2 * step or any(abs(end - total) < 0.05 * total for end in ends)
        total = total if is_sure else None
    return run_of(job, total)


def comparable(family: Family, run: Run) -> list[Trace]:
    return [trace for trace in family.traces if trace.series == run.series]


def kept(traces: tuple[Trace, ...]) -> tuple[Trace, ...]:
    def reach(index: int) -> tuple[bool, float, int]:
        trace = traces[index]
        return trace.is_complete, 0 if trace.is_complete else trace.step / (trace.total or 1), index

    older = sorted(range(len(traces) - _LATEST_KEPT), key=reach)[-_FURTHEST_KEPT:]
    return (*(traces[index] for index in sorted(older)), *traces[-_LATEST_KEPT:])


def learn(family: Family, job: Job) -> Family:
    """Record a succeeded job's curve, as far as it ran."""
    run = run_of(job, total_not_passed(job))
    if not run or len(run.points) < 2 or job.progress.broken or doubts.doubt(job):
        return family
    return replace(family, traces=kept((*family.traces, run.trace(has_ended=not job.reason))))

"""Stopping a sweep's runs that will not be its best.

As in ASHA (Li et al., MLSys 2020), each run is judged at rungs, without waiting for the others. But
no fixed share goes on. A network gives the run's stake: the chance that the sweep would miss its
best by over 1% without it. So little is stopped while the runs' order means little.
"""

import math
from enum import Enum, auto

from msgspec.structs import replace

from mlsched.model.arrays import ArrayRecord
from mlsched.model.events import Sample
from mlsched.model.job import Job
from mlsched.model.progress import Trace
from mlsched.scheduling.predict import doubts
from mlsched.scheduling.predict.remaining import total_not_passed, total_steps
from mlsched.scheduling.predict.traces import Run, Series, run_of

#: The first rung is at this share of the run, and each is so much later than the one before.
_FIRST_RUNG, _SPACING = 0.02, 1.2
#: The stake below which a run stops at its very end. It grows with the root of the share done,
#: since an early doubt costs few steps to settle.
RISK = 0.02
#: A stake under this many times the limit is doubtful.
_DOUBTFUL = 6
#: Until some run is this far without a validation value, one may still come.
_NO_VALIDATION_BY = 0.25
_TRACES_KEPT = 48


class Standing(Enum):
    PROMISING = auto()
    DOUBTFUL = auto()
    HOPELESS = auto()


def rungs_at(min_steps: int, total: float | None, step: float) -> int:
    first = max(min_steps, _FIRST_RUNG * (total or 0), 1)
    return 0 if step < first else int(math.log(step / first, _SPACING) + 1e-9) + 1


def reaches_rung(job: Job, sample: Sample, array: ArrayRecord) -> bool:
    """Whether this absorbed sample brings the job to a rung. If so, the array records its curve."""
    if sample.validation is not None and not array.validated:
        array.validated, array.traces = True, {}  # training values cannot be compared with these
    if not isinstance(sample.validation if array.validated else sample.training, float | int):
        return False
    rungs = rungs_at(job.spec.min_steps, total_steps(job), sample.step)
    if rungs <= job.rungs or not _record(job, array):
        return False
    job.rungs = rungs
    return True


def leave(job: Job, array: ArrayRecord, has_succeeded: bool) -> None:
    """A run that has failed sets no standard for the others."""
    if not (has_succeeded and _record(job, array, has_ended=job.reason is None)):
        array.traces.pop(job.id, None)


def _record(job: Job, array: ArrayRecord, has_ended: bool = False) -> bool:
    """Keep the job's curve for the others to be judged by, unless it cannot be compared."""
    run = run_of(job, total_not_passed(job))
    if not run or run.is_training == array.validated or doubts.doubt(job):
        return False
    traces = array.traces
    traces[job.id] = run.trace(has_ended)
    if len(traces) > _TRACES_KEPT:
        del traces[max(traces, key=lambda name: traces[name].best)]
    return True


def standing(job: Job, array: ArrayRecord, to_come: int) -> Standing:
    """`to_come` counts the runs that have yet to get as far. The sweep's leader always goes on."""
    others = [trace for name, trace in array.traces.items() if name != job.id]
    run = run_of(job, total_not_passed(job))
    if not (run and others) or job.progress.step == total_steps(job):
        return Standing.PROMISING
    if _leads(job, run, array) or (run.is_training and _may_yet_validate(run, others)):
        return Standing.PROMISING
    if not run.total:
        ends = [trace.step for trace in others if trace.is_complete and trace.step > run.step]
        run = run._replace(total=max(ends, default=3 * run.step))
        others = [replace(trace, total=None) for trace in others]
    if _is_stuck(run, others):
        return Standing.HOPELESS

    from mlsched.scheduling.predict import features, network  # NumPy is loaded only when needed

    stake = network.shipped("sweeps").chances(features.of_a_sweep(run, others, to_come))[0]
    limit = RISK * math.sqrt(run.share or 1)
    if stake < limit:
        return Standing.HOPELESS
    return Standing.DOUBTFUL if stake < _DOUBTFUL * limit else Standing.PROMISING


def _leads(job: Job, run: Run, array: ArrayRecord) -> bool:
    """Of runs that are level, the first to be recorded leads."""
    bests = {name: trace.best for name, trace in array.traces.items()} | {job.id: run.best}
    return min(bests, key=bests.__getitem__) == job.id


def _is_stuck(run: Run, others: list[Trace]) -> bool:
    """Whether it stands quite still, well into its run, far behind what another had by then."""
    if len(run.points) < 3 or (run.share or 0) < 0.3:
        return False
    ahead = min(Series(list(trace.points)).best(run.place_in(trace)) for trace in others)
    latest, gap = run.points[len(run.points) // 2 - 1 :], run.best - ahead
    return gap > 0.1 * abs(ahead) and max(latest) - min(latest) <= gap / 1000


def _may_yet_validate(run: Run, others: list[Trace]) -> bool:
    if not run.total or any(trace.is_complete for trace in others):
        return False
    return max(run.step, *(trace.step for trace in others)) < _NO_VALIDATION_BY * run.total

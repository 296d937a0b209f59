"""Replaying old logs through the supervisor's parser and the scheduler's stop rules."""

import codecs
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mlsched.model import events
from mlsched.model.arrays import ArrayRecord
from mlsched.model.family import Family
from mlsched.model.job import EARLY_STOPS, Attempt, Job, Reason, State
from mlsched.model.spec import JobSpec
from mlsched.scheduling.predict import doubts, halving, stopping, traces
from mlsched.scheduling.predict.progress import absorb

from .reports import read_reports
from .supervisor.curves.parser import LogParser
from .supervisor.curves.recorder import Recorder
from .supervisor.curves.scanner import Scanner

_READ_BYTES = 64 * 1024


def read_log(path: Path, spec: JobSpec, warn: Callable[[str], None]) -> list[events.Reported]:
    written: list[bytes] = []
    recorder = Recorder(written.append, spec.metric, 0, bool(spec.metric_regex))
    parser = LogParser(spec.metric, spec.metric_regex)
    scanner = Scanner(parser, lambda message: warn(f"{path}: {message}"), is_live=False)
    with path.open("rb") as file:
        for index, data in enumerate(iter(partial(file.read, _READ_BYTES), b"")):
            recorder.add_printed(
                scanner.feed(data if index else data.removeprefix(codecs.BOM_UTF8))
            )
            recorder.flush(hold_seconds=0)
    recorder.add_printed(scanner.finish())
    recorder.finish()
    return [read_reports("", 0, lines, spec.metric, 0.0) for lines in written]


def replay_logs(
    paths: Sequence[Path], spec: JobSpec, warn: Callable[[str], None]
) -> list[dict[str, Any]]:
    """Return a row for each log. Later runs learn from a run only up to where it would stop."""
    family, sweep, rows = Family(), ArrayRecord("", ()), []
    for number, path in enumerate(paths):
        job = Job(str(number), "", number, spec, 0.0, State.RUNNING, attempts=[Attempt(0.0, [])])
        reports = read_log(path, spec, warn)
        points = 0
        for sample in (sample for report in reports for sample in report.samples):
            absorb(job, job.attempts[0], [sample])
            points += sample.training is not None or sample.validation is not None
            job.reason = stopping.verdict(spec.stop, job, [sample], family)
            if spec.stop == "halving" and halving.reaches_rung(job, sample, sweep):
                standing = halving.standing(job, sweep, to_come=len(paths) - number - 1)
                if standing is halving.Standing.HOPELESS:
                    job.reason = job.reason or Reason.HALVED
            if job.reason:
                break
        progress, has_succeeded = job.progress, job.reason in (None, *EARLY_STOPS)
        if spec.stop == "halving":
            halving.leave(job, sweep, has_succeeded)
        elif has_succeeded:
            family = traces.learn(family, job)
        is_validation = progress.validation.best is not None
        names = (each.validation_name if is_validation else each.training_name for each in reports)
        rows.append(
            {
                "file": str(path),
                "metric": spec.metric,
                "name": next(filter(None, names), None),
                "points": points,
                "step": progress.step,
                "best": progress.best,
                "stopped_at": progress.step if job.reason else None,
                "reason": job.reason and job.reason.value,
                "doubt": doubts.describe(job),
            }
        )
    return rows

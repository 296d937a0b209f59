"""Supervisors cannot import the records, which need msgspec, so they spell some names again."""

import signal

from mlsched.local import snapshot_archive
from mlsched.model import job, messages, metrics, progress, spec
from mlsched.runtime import reporting, startup
from mlsched_workers.supervisor import early_stop
from mlsched_workers.supervisor.curves import marks


def test_a_supervisor_knows_the_schedulers_early_stops():
    assert set(early_stop.EARLY_STOPS) == set(job.EARLY_STOPS) == set(reporting.FINAL_STOPS)
    assert set(early_stop.EVIDENCE) == set(messages.Evidence)
    assert early_stop.QUIET_EXIT == signal.SIGRTMIN + startup.QUIET_EXIT


def test_readers_know_the_marks_that_a_supervisor_stores():
    assert {*metrics.MARKS, metrics.TICK} == set(marks.MARKS) - {marks.BEGINS}
    assert {each.name for each in marks.DoubtCode} <= {each.name for each in progress.Doubt}


def test_a_supervisor_keeps_the_diff_that_a_client_adds():
    assert snapshot_archive.DIFF_FILE == spec.DIFF_FILE

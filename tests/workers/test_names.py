"""Supervisors and launchers cannot import mlsched, so they spell some of its names again."""

import json
from types import SimpleNamespace

from mlsched.model import environment, job, metrics
from mlsched.runtime import reporting
from mlsched_workers.launchers import given
from mlsched_workers.supervisor import ending
from mlsched_workers.supervisor.recorder import Recorder


def test_a_launcher_reads_the_variables_that_clients_and_nodes_set():
    assert given.SECRET_VARIABLE == environment.SECRET_VARIABLE
    assert given.SCRIPT_VARIABLE == environment.SCRIPT_VARIABLE
    assert given.CONTROL_VARIABLE == reporting.CONTROL_VARIABLE


def test_a_supervisor_knows_the_schedulers_early_stops():
    assert set(ending.EARLY_STOPS) == set(job.EARLY_STOPS)


def test_a_step_that_a_supervisor_counted_has_the_mark_that_readers_look_for():
    lines = []
    Recorder(SimpleNamespace(write=lines.append), 0).add_reports(b'{"loss": 1}\n')
    assert metrics.COUNTED in json.loads(lines[0])

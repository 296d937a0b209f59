"""Running the simulator from tests."""

import json
import os
from pathlib import Path

import pytest

from mlsched.cli.main import main
from mlsched.sim.engine import simulate
from mlsched.sim.machines import choose_machines
from mlsched.sim.setup import prepare
from mlsched.sim.trace import Trace, TraceJob, Work, gang, lasting

SAMPLES = Path(__file__).parent / "samples"
DATA = Path(os.environ.get("MLSCHED_REFERENCE_DATA", ""))
needs_data = pytest.mark.skipif(
    not os.environ.get("MLSCHED_REFERENCE_DATA"), reason="MLSCHED_REFERENCE_DATA is not set"
)


def trace_of(*jobs):
    """Each job is (arrival, GPUs, seconds), and may add fields of its spec."""
    made = [
        TraceJob(str(n), "ann", at, gang(str(n), str(n), gpus, **dict(*more)), Work(lasting(time)))
        for n, (at, gpus, time, *more) in enumerate(jobs)
    ]
    return Trace("test", made)


def run(trace, cluster, policy, placement=None, **options):
    return simulate(prepare(trace, choose_machines(trace, cluster), policy, placement, **options))


def jcts(trace, cluster, policy, placement=None, **options):
    """In the order of the trace."""
    done = {job.name: job.jct for job in run(trace, cluster, policy, placement, **options).jobs}
    return [done[job.name] for job in trace.jobs]


def command(capsys, *arguments, status=0):
    """The summaries, less what a real clock measured; for a failure, its message."""
    assert main(["simulate", "--json", *map(str, arguments)]) == status
    output, messages = capsys.readouterr()
    if status:
        return messages
    results = json.loads(output, parse_constant=lambda name: 1 / 0)
    assert all(result.pop("decision_ms") > 0 for result in results)
    return results

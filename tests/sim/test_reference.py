"""Agreement with published results."""

import csv
from statistics import fmean

import pytest

from mlsched.sim.readers import read_trace
from mlsched.sim.readers.application import Application
from mlsched.sim.workloads import dl2
from tests.sim.runs import DATA, jcts, needs_data, run

pytestmark = needs_data


def reference(folder, **where):
    with (DATA / folder / "reference-jct.csv").open() as file:
        return [row for row in csv.DictReader(file) if where.items() <= row.items()]


@pytest.mark.parametrize("cluster", ["n4g4", "n2g4"])
@pytest.mark.parametrize(("ours", "theirs"), [("fifo", "fifo"), ("srtf", "shortest")])
def test_every_job_of_the_tiresias_trace_has_its_reference_jct(cluster, ours, theirs):
    trace = read_trace(DATA / "tiresias/60_job.csv")
    rows = reference("tiresias", cluster=cluster, policy=theirs, placement="count")
    expected = {row["job_id"]: float(row["jct"]) for row in rows}
    found = jcts(trace, str(DATA / f"tiresias/{cluster}.csv"), ours, "pool")
    assert found == [expected[job.name] for job in trace.jobs]


@pytest.mark.parametrize("workload", "1234")
def test_tiresias_is_near_its_reference_on_pollux(workload):
    trace = read_trace(DATA / f"pollux/workloads/workload-{workload}.csv")
    options = {"round_seconds": 60, "restart_seconds": 30, "settings": {"thresholds": (57600,)}}
    expected = fmean(float(row["tiresias"]) for row in reference("pollux", workload=workload))
    assert fmean(jcts(trace, "16x4", "tiresias", **options)) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("name", "shape", "batch", "split", "figures"),
    [
        ("cifar10", (4, 2), 2048, (1, 342), (0.268777, 0.020076, 1.4652)),
        ("bert", (4, 4), 384, (4, 12), (2.538951, 1.662843, 30.9741)),
        ("deepspeech2", (4, 4, 4), 640, (1, 53), (1.775686, 0.195432, 1.6051)),
        ("ncf", (1,), 32768, (2, 16384), (0.014969, 0.000339, 110.6545)),
        ("yolov3", (4,), 64, (2, 8), (0.500925, 0.118962, 1.0433)),
    ],
)
def test_the_progress_model_gives_the_worked_values(name, shape, batch, split, figures):
    application = Application(DATA / "pollux/traces" / name)
    assert application.split(batch, sum(shape)) == split
    gain = application.gain(sum(shape) * split[0] * split[1], 0)
    found = (*application.pass_times(shape, split[1]), gain)
    assert found == pytest.approx(figures, rel=1e-4, abs=1e-6)


def test_the_other_public_files_are_read_whole():
    counts = {
        "gavel/0e4a51.trace": 1181,
        "gavel/ed69ec.trace": 951,
        "alibaba-gpu-2023/openb_pod_list_default.csv": 8152 - 897,
    }
    assert {name: len(read_trace(DATA / name).jobs) for name in counts} == counts


def test_dl2_runs_at_measured_speeds():
    by_formula, measured = (
        jcts(dl2.generate(10, 0, p), "8x2", "fifo") for p in (None, DATA / "dl2")
    )
    assert by_formula != measured
    assert len(run(dl2.generate(10, 0, DATA / "dl2"), "8x2", "auto").jobs) == 10


def against_published(policy, published, **options):
    """A policy's mean JCT over the published one, and its p99. tests/slow has all workloads."""
    trace = read_trace(DATA / "pollux/workloads/workload-3.csv")
    result = run(trace, "16x4", policy, round_seconds=60, restart_seconds=30, **options).summary()
    theirs = fmean(float(row[published]) for row in reference("pollux", workload="3"))
    return result["avg_jct"] / theirs, result["p99_jct"]


@pytest.mark.parametrize(
    ("adapt_batch", "rival", "most"), [(False, "tiresias", 0.8), (True, "pollux", 0.97)]
)
def test_auto_sizes_polluxs_jobs_well_from_reports_alone(adapt_batch, rival, most):
    ratio, p99 = against_published("auto", rival, adapt_batch=adapt_batch)
    assert ratio <= most
    assert p99 <= 22420.7  # Tiresias's


def test_optimus_is_no_more_than_5_percent_behind_its_reference():
    assert against_published("optimus", "optimus")[0] <= 1.05

"""Agreement with published results."""

import csv
from statistics import fmean

import pytest

from mlsched.model.spec import Shape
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
    assert application.split(batch, shape) == split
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


@pytest.mark.parametrize(
    ("name", "profile", "shape", "local", "figures"),
    [
        ("bert", "dgx-ext", (8,), 48, (0.343981, 0.019626, 30.9741)),
        ("cifar10", "rtx", (4,), 400, (0.147448, 0.012781, 1.5314)),
        ("imagenet", "rtx", (8, 8), 200, (0.555269, 0.085786, 3.6230)),
        ("deepspeech2", "aws", (4,) * 6, 20, (1.381883, 0.582283, 1.5836)),
    ],
)
def test_sias_worked_values(name, profile, shape, local, figures):
    application = Application(DATA / "sia/traces" / name, profile)
    assert application.split(sum(shape) * local, shape) == (1, local)
    found = (*application.pass_times(shape, local), application.gain(sum(shape) * local, 0))
    assert found == pytest.approx(figures, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "alone"),
    [
        ("bert", (16_360, 7_998, 1_650)),
        ("cifar10", (6_886, 3_372, 1_312)),
        ("deepspeech2", (20_387, 12_427, 10_953)),
        ("imagenet", (639_177, 320_716, 145_295)),
        ("yolov3", (37_739, 73_404, 14_483)),
    ],
)
def test_sias_times_alone_on_one_gpu(name, alone):
    """With one start, and the best batch in each epoch. The reference does not give its grid."""
    job = next(
        j for j in read_trace(DATA / "sia/philly/workload-1.csv").jobs if j.spec.family == name
    )
    low, high = job.work.adaptive.batch_range
    batches = [int(low * (high / low) ** (n / 6) + 1e-6) for n in range(7)]
    found = [
        job.work.startup_seconds
        + sum(map(min, *(on_type(Shape(1, 0, batch), "n").epoch_seconds for batch in batches)))
        for on_type in job.work.by_gpu_type.values()
    ]
    assert found == pytest.approx(alone, rel=0.035)


def test_from_a_cold_start_auto_beats_sia_on_its_first_jobs():
    trace = read_trace(DATA / "sia/philly/workload-1.csv")
    theirs = {r["name"]: float(r["jct"]) for r in reference("sia", workload="philly/workload-1")}
    trace.jobs = trace.jobs[:40]
    early = [
        job
        for job in run(trace, None, "auto", is_cold=True).jobs
        if job.finished_at < trace.jobs[-1].submitted_at
    ]
    assert len(early) > 20
    assert sum(job.jct for job in early) < sum(theirs[job.name] for job in early)


def test_gavels_jobs_are_slower_on_older_gpus():
    trace = read_trace(DATA / "gavel/ed69ec.trace")
    trace.jobs = [job for job in trace.jobs if not job.spec.gpu_types][:10]
    plain, v100, k80 = (fmean(jcts(trace, f"10x1{end}", "fifo")) for end in ("", ":V100", ":k80"))
    assert plain == v100 < k80 / 2

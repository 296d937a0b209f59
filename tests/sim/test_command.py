import csv
import os
import pty
import re
import subprocess
from collections import Counter
from statistics import fmean

import pytest

from mlsched.cli.main import main
from mlsched.sim.workloads import dl2, mlfs
from tests.cluster import MLSCHED
from tests.sim.runs import SAMPLES, command

TRACE = SAMPLES / "tiresias.csv"


def test_there_is_one_result_for_each_policy_and_placement(capsys):
    results = command(
        capsys, TRACE, "--cluster=2x2", "--policy=FIFO, srtf", "--placement=pool,pack"
    )
    assert [(r["policy"], r["placement"], r["jobs"]) for r in results] == [
        (policy, placement, 4) for policy in ("fifo", "srtf") for placement in ("pool", "pack")
    ]


def test_a_seed_gives_the_same_result_in_any_process():
    def output(seed, hashes):
        arguments = ["--workload=mlfs", "--jobs=25", "--cluster=8x4", "--policy=auto,mlf-h,gandiva"]
        return re.sub(
            r'"decision_ms": .*',
            "",
            subprocess.check_output(
                [*MLSCHED, "simulate", *arguments, "--json", f"--seed={seed}"],
                env={**os.environ, "PYTHONHASHSEED": hashes},
                text=True,
            ),
        )

    assert output(3, "1") == output(3, "2") != output(4, "1")


def test_a_history_brings_its_cluster_and_more_gpus_can_be_added(capsys):
    own, larger = (
        command(capsys, SAMPLES / "history.csv", "--policy=fifo", *more)[0]
        for more in ((), ("--cluster=+1x2",))
    )
    assert (own["deadline_ratio"], larger["deadline_ratio"], larger["avg_wait"]) == (0, 1, 0)


def test_jobs_that_are_too_large_are_named_and_counted(capsys):
    assert main(["simulate", str(TRACE), "--cluster=1x3"]) == 0
    table, messages = capsys.readouterr()
    assert "left out 1 job too large for the cluster: job 1 needs 4 GPUs" in messages
    assert table.splitlines()[1].split()[:3] == ["auto", "pack", "3"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give a TRACE or a --workload"),
        ((TRACE,), "names no cluster"),
        ((TRACE, "--cluster=4by4"), "expected NODESxGPUS"),
        ((TRACE, "--cluster=0x4"), "expected 1 to 20000 nodes"),
        ((TRACE, "--cluster=+1x4"), "no cluster of its own"),
        ((TRACE, "--cluster=1x0"), "no job fits the cluster"),
        ((TRACE, "--cluster=1x4", "--policy=fifo,tiresis"), "did you mean tiresias?"),
        ((TRACE, "--cluster=1x4", "--placement=x"), "unknown placement"),
        ((TRACE, "--cluster=1x4", "--set=tiresias.thresholds=9,1"), "rising GPU times"),
        ((TRACE, "--cluster=1x4", "--per-job", TRACE), "is the trace itself"),
        ((TRACE, "--cluster=1x4", "--report=/no/such/r.html"), "cannot write"),
        (("--workload=mlfs", "--jobs=10000000"), "from 1 to 1000000"),
        (("--workload=mlfs", "--arrivals=poisson"), "go with --workload dl2"),
        (("--workload=mlfs", "--profiles", SAMPLES / "workloads"), "validation-BATCH.csv"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, capsys):
    assert message in command(capsys, *arguments, status=2)


def test_the_report_has_every_plot_loads_nothing_and_keeps_text_as_text(tmp_path, capsys):
    page = tmp_path / "<b>.html"
    command(capsys, "--workload=mlfs", "--jobs=15", "--policy=auto,fifo", "--report", page)
    html = page.read_text()
    assert html.count("<svg") == len(re.findall("<h2>", html)) == 8
    assert not re.search(r"https?:|<script|<link|<img|<b>", html)


def test_each_jobs_result_is_written_and_a_name_is_no_formula(tmp_path, capsys):
    (trace := tmp_path / "t.csv").write_text("job_id,num_gpu,submit_time,duration\n=1+1,1,5,7\n")
    command(capsys, trace, "--cluster=1x1", "--per-job", tmp_path / "jobs.csv")
    (row,) = csv.DictReader((tmp_path / "jobs.csv").read_text().splitlines())
    assert (row["name"], float(row["jct"])) == ("'=1+1", 7)


def test_the_progress_bar_is_for_terminals_only(capsys):
    main(arguments := ["simulate", str(TRACE), "--cluster=1x4"])
    assert "\r" not in capsys.readouterr().err
    ours, theirs = pty.openpty()
    subprocess.run([*MLSCHED, *arguments], stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"\rauto, pack [" in terminal.read(10_000)


def test_the_mlfs_workload_has_the_papers_ranges_and_takes_measured_curves():
    jobs = mlfs.generate(300, 0, None).jobs
    assert {job.spec.workers for job in jobs} == {1, 2, 4, 8, 16, 32}
    assert {job.spec.family for job in jobs} == {"alexnet", "lstm", "mlp", "resnet", "svm"}
    assert {job.spec.urgency for job in jobs} == set(range(1, 11))
    assert all(job.spec.deadline_at - job.submitted_at >= 1800 for job in jobs)
    assert {job.spec.family for job in mlfs.generate(5, 0, SAMPLES).jobs} == {"toy"}


def test_dl2s_arrivals_have_their_shapes_and_estimates_their_errors():
    def per_slot(arrivals):
        counts = Counter(j.submitted_at for j in dl2.generate(800, 0, None, arrivals).jobs)
        return [counts[1200 * slot] for slot in range(75)]

    google = per_slot("google")
    assert (min(google), max(google), fmean(google)) == (3, 10, pytest.approx(6.05, abs=0.1))
    assert set(per_slot("uniform")) == {10}
    assert 8 < fmean(per_slot("poisson")) < 10
    jobs = dl2.generate(99, 0, None, lengths="weibull", estimate_error=0.2).jobs
    errors = [job.work.steps_per_epoch * dl2.REPORTS / job.spec.steps - 1 for job in jobs]
    assert -0.2 <= min(errors) < -0.15 < 0.15 < max(errors) <= 0.2


def test_preemptible_overrides_what_the_trace_says(capsys):
    workload = ("--workload=mlfs", "--jobs=60", "--cluster=8x4", "--policy=tiresias")
    none, half, everyone = (
        command(capsys, *workload, f"--preemptible={share}")[0]["preemptions"]
        for share in ("none", "50%", "ALL")
    )
    assert 0 == none < min(half, everyone)
    assert "all, none, or a share" in command(capsys, *workload, "--preemptible=2", status=2)

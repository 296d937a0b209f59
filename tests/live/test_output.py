"""Logs and metrics."""

import subprocess
import sys

from tests.cluster import printed, python, reaches, until
from tests.workers.test_parser import LINES, NOT_LOSSES

WAIT_FOR_GATE = "import os, time\nwhile not os.path.exists(os.environ['GATE']): time.sleep(0.05)\n"


def test_pythons_output_shows_while_it_runs(cluster):
    job = cluster.submit(python("import time; print('started'); time.sleep(600)"))
    assert printed(job, "started") == "started\n"
    assert reaches(job, "running").finished_at is None


def test_bars_broken_bytes_and_escape_codes_are_tamed_unless_raw(cluster):
    data = b"10%\r50%\r100%\n\xff\x1b[2Jok\n"
    job = cluster.submit(python(f"import os; os.write(2, {data!r})")).wait(60)
    assert cluster.run("logs", job.id).stdout == "100%\n\ufffdok\n"
    assert cluster.run("logs", "--raw", job.id, text=False).stdout == data


def test_following_works_for_a_node_with_a_disk_of_its_own(make_cluster, tmp_path):
    cluster = make_cluster().up("--nodes=0")
    code = f"print(*range(400_000), sep='\\n')\n{WAIT_FOR_GATE}print('the end')"
    submitted = cluster.run("submit", "--env", f"GATE={tmp_path / 'go'}", "--", *python(code))
    assert "no node is up" in submitted.stderr
    follower = cluster.spawn("logs", "-f", submitted.stdout.strip())
    cluster.join(cluster.url, "far")
    assert [int(follower.stdout.readline()) for _ in range(400_000)] == list(range(400_000))
    (tmp_path / "go").touch()
    assert (follower.stdout.read(), follower.wait()) == ("the end\n", 0)
    assert len(cluster.run("logs", 1).stdout.split()) == 400_002
    assert not list(cluster.home.glob("**/log.*"))


def test_a_log_past_its_limit_keeps_its_start_and_its_end(make_cluster):
    cluster = make_cluster().up("--set=log_limit=1M")
    job = cluster.submit(python("print('first'); print('x' * 20_000_000); print('last')")).wait(60)
    result = cluster.run("logs", job.id)
    assert (result.stdout[:6], result.stdout[-6:]) == ("first\n", "\nlast\n")
    assert "past the log limit" in result.stderr
    assert sum(path.stat().st_size for path in cluster.home.glob("**/log.*")) < 1.3 * 2**20


def test_ordinary_output_gives_a_curve_with_no_flag(cluster):
    def run(lines):
        return cluster.submit(python(f"import sys; print(*{lines!r}, sep='\\n', file=sys.stderr)"))

    jobs = [(run([line]), expected) for line, expected in LINES[:7]]
    for job, expected in jobs:
        (point,) = job.wait(60).metrics()
        assert point["loss"] == expected.get("loss", expected.get("train_loss"))
    assert run(NOT_LOSSES).wait(60).metrics() == []


def test_a_pattern_finds_a_metric_in_odd_output(cluster):
    job = cluster.submit(["printf", "E(0.5)\\nE(0.25)"], metric="energy", metric_regex=r"E\((.*)\)")
    assert [(p["step"], p["energy"]) for p in job.wait(60).metrics()] == [(1, 0.5), (2, 0.25)]


def test_report_works_in_an_environment_that_lacks_mlsched(cluster, tmp_path):
    code = (
        "import mlsched; mlsched.report(step=3, loss=float('nan'), acc=0.5, note='x'); "
        "print(mlsched.should_stop(), hasattr(mlsched, 'BadInput'))"
    )
    bare = cluster.submit([sys.executable, "-S", "-c", code], cwd=tmp_path).wait(60)
    full = cluster.submit(python(code), cwd=tmp_path).wait(60)
    assert (bare.logs(), full.logs()) == ("False False\n", "False True\n")
    (point,) = cluster.json("metrics", bare.id)
    assert point == {"step": 3, "time": point["time"], "loss": None, "acc": 0.5}


def test_outside_a_job_the_runtime_does_nothing_and_imports_little():
    code = (
        "import sys, mlsched; mlsched.report(step=1, loss=object()); "
        "print(mlsched.should_stop(), 'redis' in sys.modules)"
    )
    assert subprocess.check_output(python(code), text=True) == "False False\n"


def test_a_long_curve_arrives_whole_and_in_order(cluster):
    code = (
        "import mlsched, time\nfor i in range(9000):\n"
        "  mlsched.report(step=i, **{n: i / 7 for n in ('loss', 'a', 'b', 'c', 'd', 'e')})\n"
        "  time.sleep(0.2 * (i % 3000 == 0))"
    )
    job = cluster.submit(python(code)).wait(60)
    assert [point["step"] for point in job.metrics()] == list(range(9000))


def test_the_last_report_of_a_flood_arrives(cluster):
    code = "import mlsched\nfor i in range(150_000): mlsched.report(step=i, loss=1.0)"
    assert cluster.submit(python(code)).wait(120).metrics()[-1]["step"] == 149_999


def test_a_running_jobs_usage_is_measured(cluster):
    job = cluster.submit(python("held = b'x' * (50 << 20)\nwhile True: pass"))

    def busy():
        usage = job.refresh().tasks and job.tasks[0]["usage"]
        return usage and usage["cpu_percent"] > 0 and usage

    assert until(busy)["mem_mib"] >= 50

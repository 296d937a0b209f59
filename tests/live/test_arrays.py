"""Arrays, sweeps, reruns, holds, quotas and usage, through the command line and the client."""

import csv
import io

import pytest

from mlsched import BadInput
from tests.cluster import frozen, gate, python, reaches, until

TRIAL = """
import sys, time, mlsched
for step in range(1, 10):
    mlsched.report(step=step, val_loss=float(sys.argv[1]) + 1 / step)
    while step == 8 and float(sys.argv[1]) > 0 and not mlsched.should_stop():
        time.sleep(0.02)
    if mlsched.should_stop():
        break
"""
#: The second is a little behind the first. The third is the best, and waits for a file.
CLOSE_TRIAL = """
import os, sys, time, mlsched
index = int(os.environ["MLSCHED_ARRAY_INDEX"])
while index == 2 and not os.path.exists(sys.argv[1]):
    time.sleep(0.02)
for step in range(1, 61):
    mlsched.report(step=step, val_loss=(1, 1.05, 0.5)[index] + 2 / step)
    time.sleep(0.1 if index == 1 else 0)
    if mlsched.should_stop():
        break
"""


def test_an_array_is_one_id_and_only_its_failures_run_again(cluster, tmp_path):
    script = 'echo "$MLSCHED_ARRAY_INDEX $WORD"; [ $MLSCHED_ARRAY_INDEX != 2 ] || [ -e mended ]'
    options = ("--array=1-3%1", "--env=WORD=kept", f"--cwd={tmp_path}")
    array = cluster.run("submit", *options, "--", "sh", "-c", script).stdout.strip()
    jobs = cluster.json("wait", array, status=1)
    assert [(job["id"], job["state"][0]) for job in jobs] == [
        (f"{array}.{index}", state) for index, state in enumerate("sfs", start=1)
    ]
    assert jobs[0]["finished_at"] <= jobs[1]["started_at"]
    assert cluster.run("logs", array).stdout == "".join(
        f"==> {array}.{index} <==\n{index} kept\n" for index in (1, 2, 3)
    )
    shown = cluster.json("show", array.rpartition("-")[2])
    assert (shown["state"], len(shown["jobs"])) == ("failed", 3)
    (tmp_path / "mended").touch()
    again = cluster.client.job(cluster.run("rerun", array).stdout.strip()).wait(60)
    assert [(job.id, job.logs()) for job in again.jobs()] == [(f"{again.id}.2", "2 kept\n")]
    assert [row["state"] for row in again.leaderboard()] == ["succeeded"] * 3
    assert "--all" in cluster.run("rerun", again.id, status=2).stderr


def test_a_sweep_with_halving_ranks_its_jobs(cluster):
    sweep = cluster.submit(
        [*python(TRIAL), "{x}"],
        sweep={"x": [0, 1, 2], "tag": ["=cmd()"]},
        sweep_seed=5,
        array="%1",
        env={"TAG": "{tag}"},
        name="x={x}",
        stop="halving",
        steps=9,
        metric="val_loss",
    )
    assert sweep.jobs()[0].name == "x=0"
    assert sweep.wait(60).state == "succeeded"
    table = cluster.run("leaderboard", sweep.id, "--csv").stdout
    rows = csv.DictReader(io.StringIO(table))
    assert [(r["x"], r["tag"], r["reason"], r["step"] == "9.0") for r in rows] == [
        ("0", "'=cmd()", "", True),
        ("1", "'=cmd()", "halved", False),
        ("2", "'=cmd()", "halved", False),
    ]
    assert cluster.json("show", sweep.jobs()[0].id)["command"][-1] == "0"
    with pytest.raises(BadInput, match="is an array"):
        sweep.metrics()


def test_a_doubtful_job_of_a_preemptible_sweep_waits_for_the_rest(make_cluster, tmp_path):
    cluster = make_cluster().up("--cpus=1")
    options = {"stop": "halving", "steps": 60, "preemptible": True, "metric": "val_loss"}
    sweep = cluster.submit([*python(CLOSE_TRIAL), tmp_path / "open"], array="0-2", **options)
    _, doubtful, last = sweep.jobs()
    reaches(doubtful, "suspended")
    reaches(last, "running")
    (tmp_path / "open").touch()
    assert sweep.wait(60).state == "succeeded"
    assert (doubtful.refresh().attempts, last.refresh().reason) == (1, None)


def test_arrays_and_holds_outlast_the_scheduler_and_work_without_it(make_cluster, tmp_path):
    cluster = make_cluster().up("--cpus=2")
    with frozen(*cluster.pids("scheduler")):
        doomed = cluster.submit(["touch", tmp_path / "ran"], array="0-49", key="k")
        assert cluster.submit(["false"], array="0-1", key="k").id == doomed.id
        assert cluster.client.job(f"{doomed.id}.7").state == "queued"
        assert {job.state for job in doomed.cancel().jobs()} == {"cancelled"}
    array = cluster.submit(gate(tmp_path / "open"), array="0-9%1")
    after = cluster.submit(["true"], after=array.id)
    reaches(array, "running")
    assert "9 jobs; its array runs at most 1" in cluster.run("status").stdout
    cluster.run("hold", f"{array.id}.9")
    assert "only a queued job" in cluster.run("hold", f"{array.id}.0", status=2).stderr
    (changed,) = cluster.json("update", after.id, "--urgency=9", "--deadline=1h")
    assert (changed["urgency"], changed["deadline_at"] > changed["submitted_at"]) == (9, True)
    cluster.kill("scheduler")
    (tmp_path / "open").touch()
    array.jobs()[8].wait(60)
    assert "held" in array.why()["waiting"]
    cluster.run("release", array.id)
    assert after.wait(60).state == array.refresh().state == "succeeded"
    assert not (tmp_path / "ran").exists()
    assert cluster.redis.keys("mlsched:user:*:cancels") == []


def test_a_quota_holds_and_usage_adds_up(make_cluster, tmp_path):
    cluster = make_cluster().up("--cpus=4", "--gpus=2", "--set=history=1")
    user = cluster.json("info")["user"]
    cluster.run("quota", user, "--gpus=1")
    assert "quota" in cluster.run("submit", "--gpus=2", "--", "true", status=2).stderr
    first, second = (cluster.submit(gate(tmp_path / "open"), gpus=1, cpus=2) for _ in range(2))
    reaches(first, "running")
    until(lambda: "quota" in second.why()["waiting"])
    (now,) = cluster.json("usage")
    assert [now[field] for field in ("running", "queued", "gpus", "quota_gpus")] == [1, 1, 1, 1]
    assert cluster.json("quota", user, "--gpus=none") == [
        {"user": user, "gpus": None, "cpus": None, "jobs": None}
    ]
    reaches(second, "running")
    running = cluster.json("usage")[0]["gpu_hours"]
    (tmp_path / "open").touch()
    until(
        lambda: len(cluster.client.jobs(all=True)) == 1 and not cluster.json("usage")[0]["running"]
    )
    (row,) = csv.DictReader(io.StringIO(cluster.run("usage", "--csv", "--since=1d").stdout))
    assert float(row["gpu_hours"]) > running > 0
    assert float(row["core_hours"]) == pytest.approx(2 * float(row["gpu_hours"]), rel=0.01)
    assert cluster.json("usage", "--since=2999-01-01")[0]["gpu_hours"] == 0

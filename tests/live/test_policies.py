from itertools import pairwise
from statistics import fmean

import pytest

from tests.cluster import gate, printed, python, reaches, until

FLAT = """
import itertools, time, mlsched
for step in itertools.count(1):
    mlsched.report(step=step, loss=max(0.5, 3 - step / 2))
    if step == 60:
        print("flat")
    if mlsched.should_stop():
        break
    time.sleep(0.01)
"""


def test_a_policy_is_switched_in_place_kept_and_replayed(make_cluster, tmp_path):
    cluster = make_cluster().up("--cpus=1", "--gpus=0")
    blocker = reaches(cluster.submit(gate(tmp_path / "open")), "running")
    older = cluster.submit(["sleep", "0.5"], urgency=1, name="=cmd")
    urgent = cluster.submit(["sleep", "0.2"], urgency=10)
    pids = cluster.pids("scheduler")
    assert "did you mean fifo?" in cluster.run("policy", "use", "fiffo", status=2).stderr
    assert cluster.json("policy", "use", "fifo") == {"policy": "fifo", "model": None}
    assert cluster.pids("scheduler") == pids
    assert f"behind {older.id}" in cluster.run("why", urgent.id).stdout
    (tmp_path / "open").touch()
    jobs = [job.wait(60) for job in (blocker, older, urgent)]
    assert older.started_at < urgent.started_at

    cluster.run("history", "export", past := tmp_path / "past.csv")
    assert ",'=cmd," in past.read_text()
    fifo, auto = cluster.json("simulate", past, "--policy=fifo,auto")
    gaps = sum(b.started_at - a.finished_at for a, b in pairwise(jobs))
    slack = gaps + blocker.started_at - blocker.submitted_at
    live = fmean(job.finished_at - job.submitted_at for job in jobs)
    assert fifo["avg_jct"] == pytest.approx(live, abs=slack)
    assert (fifo["jobs"], auto["jobs"], auto["preemptions"]) == (3, 3, 0)

    cluster.run("restart")
    assert [p["name"] for p in cluster.json("policy", "list") if p["active"]] == ["fifo"]
    cluster.run("down")
    assert cluster.up("--set=policy=fair").json("info")["policy"] == "fair"


def test_a_job_stops_for_load_only_when_another_waits(cluster):
    job = cluster.submit(python(FLAT), cpus=2, under_load="converged")
    printed(job, "flat")
    ahead = until(lambda: (found := job.why()["forecast"]) and found["step"] > 120 and found)
    assert (ahead["phase"], ahead["value"]) == ("fluctuation", pytest.approx(0.5))
    assert job.refresh().state == "running"
    assert cluster.submit(["true"]).wait(60).state == "succeeded"
    assert (job.refresh().state, job.reason) == ("succeeded", "converged")


def test_a_target_out_of_reach_ends_the_job(cluster):
    job = cluster.submit(python(FLAT), stop="target", target=0.01).wait(60)
    assert (job.state, job.reason, job.exit_code) == ("failed", "target_unreachable", 0)

import csv
from pathlib import Path

import msgspec
import pytest

from mlsched.learn import weights
from mlsched.learn.candidate import MARK, Candidate, Score
from tests.cluster import gate, python, reaches, until

SHIPPED = Path(weights.__file__).parent
ELASTIC = """
import os, time, mlsched
step = 0
while not mlsched.should_stop():
    step += int(os.environ["WORLD_SIZE"])
    mlsched.report(step=step)
    time.sleep(0.02)
"""


def test_real_jobs_run_under_each_learned_policy_and_a_bad_file_changes_nothing(
    make_cluster, tmp_path
):
    cluster = make_cluster().up("--nodes=2", "--cpus=1", "--gpus=0", "--set=min_run=0")
    for policy in ("mlf-rl", "mlfs", "dl2"):
        model = cluster.json("policy", "use", policy)["model"]
        blocker = reaches(cluster.submit(gate(tmp_path / policy), workers=2), "running")
        jobs = [cluster.submit(["true"], urgency=urgency) for urgency in (1, 5, 9)]
        assert f"decided by model {model}" in cluster.run("why", jobs[0].id).stdout
        (tmp_path / policy).touch()
        assert {(j.wait(60).state, j.why()["model"]) for j in (blocker, *jobs)} == {
            ("succeeded", model)
        }

    elastic = cluster.submit(python(ELASTIC), workers="1:2", steps=10**6)
    until(lambda: (size := elastic.why()["size"]) and size["workers"] == 2 and size["speedups"])
    elastic.cancel().wait(60)
    cluster.run("history", "export", past := tmp_path / "past.csv")
    assert "[1 2]" in past.read_text()
    assert cluster.json("simulate", past, "--policy=dl2")[0]["jobs"] == 13

    (bad := tmp_path / "bad").write_bytes((SHIPPED / "mlf-rl.safetensors").read_bytes()[:-1])
    assert "damaged" in cluster.run("policy", "use", "mlf-rl", "--model", bad, status=2).stderr
    assert cluster.json("info")["policy"] == "dl2"
    own = cluster.json("policy", "use", "mlf-rl", "--model", SHIPPED / "mlf-rl.safetensors")
    cluster.run("restart")
    assert [p["model"] for p in cluster.json("policy", "list") if p["active"]] == [own["model"]]
    assert cluster.json("info")["policy_error"] is None

    cluster.redis.set("mlsched:core:weights", b"of another version")
    cluster.run("restart")
    assert "auto is running, because" in until(lambda: cluster.json("info")["policy_error"])
    assert cluster.submit(["true"]).wait(60).state == "succeeded"


def retraining_cluster(make_cluster, *settings):
    options = ("--set=learn.every=1s", "--set=learn.iterations=1", "--set=policy=fifo", *settings)
    cluster = make_cluster().up("--cpus=2", "--gpus=0", *options)
    until(lambda: "it takes 40" in cluster.run("policy", "list").stderr)
    for _ in range(40):
        cluster.submit(["true"])
    return cluster


def test_the_cluster_retrains_as_an_ordinary_job(make_cluster):
    pytest.importorskip("torch")
    cluster = retraining_cluster(make_cluster)
    job = until(lambda: next((j for j in cluster.client.jobs() if j.name == "retrain"), None))
    assert job.wait(150).state == "succeeded", job.logs()
    until(lambda: f"{job.id}: the candidate" in cluster.run("policy", "list").stderr)


def test_only_a_candidate_that_wins_is_adopted_and_policy_use_goes_back(make_cluster, tmp_path):
    def hand_back(avg_jct, deadline_ratio):
        model = (SHIPPED / "mlf-rl.safetensors").read_bytes()
        found = Candidate("mlf-rl", model, Score(avg_jct, deadline_ratio), Score(100, 0.9))
        (tmp_path / "draft").write_bytes(MARK.encode() + msgspec.json.encode(found))
        (tmp_path / "draft").replace(tmp_path / "result")

    script = "[ -e hold ] && touch held; while [ -e hold ]; do sleep 0.05; done; cat result"
    (program := tmp_path / "python").write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
    program.chmod(0o755)
    hand_back(50, 0.8)
    cluster = retraining_cluster(make_cluster, f"--set=learn.python={program}")
    until(lambda: "did not win" in cluster.run("policy", "list").stderr)
    assert cluster.json("info")["policy"] == "fifo"
    (tmp_path / "hold").touch()
    until((tmp_path / "held").exists)
    hand_back(50, 0.9)
    cluster.run("policy", "use", "fifo")
    (tmp_path / "hold").unlink()
    until(lambda: "not adopted" in (cluster.home / "logs/scheduler.log").read_text())
    until(lambda: cluster.json("info")["policy"] == "mlf-rl")
    hand_back(99, 0.9)
    until(lambda: "did not win" in cluster.run("policy", "list").stderr)
    assert cluster.json("policy", "use", "fifo") == {"policy": "fifo", "model": None}


def test_auto_tunes_itself_and_its_settings_outlast_a_restart(make_cluster, tmp_path):
    cluster = retraining_cluster(make_cluster, "--set=policy=auto")
    until(lambda: "the candidate did not win" in cluster.run("policy", "list").stderr)
    assert cluster.json("policy", "train", "auto")["adopted"] is False
    (tmp_path / "auto.toml").write_text("auto.patience = 4\n")
    cluster.run("policy", "use", "auto", "--model=auto.toml")
    cluster.run("restart")
    cluster.run("history", "export", "past.csv")
    assert "auto.patience=4" in cluster.run("policy", "list").stderr
    rows = csv.DictReader((tmp_path / "past.csv").read_text().splitlines())
    assert {row["id"]: row["value"] for row in rows}["auto.patience"] == "4.0"
    assert cluster.json("policy", "use", "auto") == {"policy": "auto", "model": None}

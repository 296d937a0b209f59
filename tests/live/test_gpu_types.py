"""A real node with two faked types of card, and jobs whose speed depends on the one they get."""

import pytest

from tests.cluster import python, until
from tests.gpus import Cards, card

SLOW, FAST = "Tesla T4", "NVIDIA A100-SXM4-80GB"
TRAINER = """
import os, sys, time, mlsched
from pathlib import Path
saved = Path(os.environ["MLSCHED_CHECKPOINT_DIR"], "step")
step, began = int(saved.read_text()) if saved.exists() else 0, time.monotonic()
speed = 100 * ({times} if os.environ["CUDA_VISIBLE_DEVICES"] == "1" else 1)
while not mlsched.should_stop():
    mlsched.report(step=(now := step + int((time.monotonic() - began) * speed)), loss=1)
    saved.write_text(str(now))
    time.sleep(0.1)
"""


@pytest.fixture
def cluster(make_cluster, tmp_path):
    slow = card("GPU-a", 1) | {"name": SLOW, "mib": 15_000, "capability": [7, 5]}
    fast = card("GPU-b", 2) | {"name": FAST, "mib": 80_000, "capability": [8, 0]}
    eager = ("--set=min_run=1s", "--set=min_run_startups=0", "--set=retry_delay=0")
    return make_cluster(env=Cards(tmp_path, slow, fast).env).up("--cpus=2", *eager)


def cards_of(cluster, job):
    return [attempt["gpu_type"] for attempt in cluster.json("show", job.id)["history"]]


def test_jobs_are_placed_and_moved_by_what_they_report(cluster, tmp_path):
    def submit(name, times, **options):
        command = python(TRAINER.format(times=times))
        return cluster.submit(command, family=name, gpus=1, cpus=1, steps=10**9, **options)

    bert, speech = submit("bert", 10, preemptible=True), submit("speech", 1.2, preemptible=True)
    until(lambda: [each["measured"] for each in bert.why()["gpu_speeds"]] == [True, True])
    until(lambda: [each["measured"] for each in speech.why()["gpu_speeds"]] == [True, True])
    assert (cards_of(cluster, bert), cards_of(cluster, speech)) == ([SLOW, FAST], [FAST, SLOW])
    assert bert.why()["gpu_speeds"][1]["speedup"] == pytest.approx(10, rel=0.4)
    assert cluster.json("info")["policy_error"] is None
    cluster.cancel_all()
    for name, expected in ("bert", FAST), ("speech", SLOW):
        job = cluster.submit(["true"], family=name, gpus=1).wait(60)
        assert cards_of(cluster, job) == [expected]
    cluster.run("history", "export", str(tmp_path / "past.csv"))
    replay = cluster.run("simulate", str(tmp_path / "past.csv"), "--cluster=+1x2:h100")
    assert "no measured speed on h100" in replay.stderr


def test_types_are_shown_asked_for_and_counted(cluster, tmp_path):
    shown = [
        (d["name"], d["capability"], d["weight"]) for d in cluster.client.nodes()[0]["devices"]
    ]
    assert shown == [(SLOW, "7.5", 0.22), (FAST, "8.0", 1)]
    (script := tmp_path / "job.sbatch").write_text(
        "#!/bin/sh\n#SBATCH --gres=gpu:a100:1 -o /dev/null\ntrue"
    )
    job = cluster.client.job(cluster.json("submit", str(script))["id"]).wait(60)
    assert cards_of(cluster, job) == [FAST]
    script.write_text(script.read_text().replace("a100", "v100"))
    for arguments in ([str(script)], ["--gpu-type=v100", "--", "true"]):
        assert f"1 {SLOW}, 1 {FAST}" in cluster.run("submit", *arguments, status=2).stderr
    cluster.run("run", "--gpu-type=T4", str(script))
    full = "import os; assert os.environ['CUDA_VISIBLE_DEVICES'] == '1', 'CUDA out of memory.'"
    job = cluster.submit(python(full), gpus=1, retries=1).wait(60)
    assert (job.state, cards_of(cluster, job)) == ("succeeded", [SLOW, FAST])

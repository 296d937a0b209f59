"""Times, filters, and the code and the outputs of earlier jobs."""

import time

import pytest

from mlsched import BadInput
from tests.cluster import gate, python, reaches


def test_begin_and_a_new_time_limit(cluster):
    later = cluster.json("submit", "--begin", "tomorrow 9am", "--", "true")
    assert time.localtime(later["begin_at"])[3:5] == (9, 0)
    soon = cluster.submit(["true"], begin="1.5s").wait(60)
    assert soon.started_at - soon.submitted_at > 1.4
    assert (
        "has passed" in cluster.run("submit", "--begin=2020-01-01", "--", "true", status=2).stderr
    )
    job = reaches(cluster.submit(["sleep", "600"], time="1h"), "running")
    assert cluster.json("update", job.id, "--time", "+30m")[0]["time_seconds"] == 5400
    with pytest.raises(BadInput, match="no time limit"):
        job.update(time="none").update(time="+1h")
    assert job.update(time=0.1).wait(60).reason == "time_limit"
    assert cluster.client.job(later["id"]).state == "queued"


def test_a_booking_is_listed_and_keeps_a_long_job_waiting(make_cluster):
    cluster = make_cluster().up("--cpus=2")
    (node,) = cluster.node_states()
    running = reaches(cluster.submit(["sleep", "600"]), "running")
    (booking,) = cluster.json("book", node, "--begin=2h", "--until=1h", "--reason=fans")
    assert (booking["end_at"] - booking["start_at"], booking["jobs"]) == (3600, [running.id])
    assert "already" in cluster.run("book", node, "--until=3h", status=2).stderr
    long = cluster.submit(["true"], time="3h")
    assert cluster.submit(["true"], time="1h").wait(60).state == "succeeded"
    assert "booked by an admin" in cluster.run("why", long.id).stdout
    assert cluster.json("book", "--cancel", booking["id"]) == []
    assert long.wait(60).state == "succeeded"


def test_filters_reach_past_the_last_fifty_jobs(cluster):
    failed = cluster.submit("printf 'step %s loss %s\\n' 1 3 2 1 3 2; false", name="a[1]", steps=6)
    assert (failed.wait(60).value, failed.best, failed.progress) == (2, 1, 0.5)
    cluster.submit(["true"], array="0-59", hold=True).cancel().wait(60)
    held = cluster.submit(["true"], name="a[1]-more", hold=True)

    def found(*flags):
        return [job["id"] for job in cluster.json("status", *flags)]

    assert found("--name=a[1]") == [failed.id]
    assert found("--name=a*-more", "--state=Queued,failed", f"--user={held.user}") == [held.id]
    assert found("--user", held.user[1:]) == []
    assert "loss 2" in cluster.run("status", "--state=failed", "--name=a[1]").stdout
    assert "expected one of" in cluster.run("status", "--state=done", status=2).stderr


def test_a_snapshots_code_is_fetched_and_later_jobs_find_its_outputs(make_cluster, tmp_path):
    cluster = make_cluster().up("--nodes=0")
    for name in "ab":
        cluster.join(cluster.url, name, "--cpus=1")
    (code := tmp_path / "code").mkdir()
    (code / "train.sh").write_text("echo model > out; echo state > $MLSCHED_CHECKPOINT_DIR/c")
    command = [*gate(tmp_path / "go")[:2], f"{gate('')[2]}; sh train.sh", str(tmp_path / "go")]
    first = cluster.submit(command, snapshot=True, cwd=code, require={"node": "b"})
    (code / "train.sh").unlink()
    cluster.run("fetch", first.id, tmp_path / "copy")
    assert (tmp_path / "copy/train.sh").read_text().startswith("echo model")
    assert "exists already" in cluster.run("fetch", first.id, tmp_path / "copy", status=2).stderr
    reader = "cat $MLSCHED_AFTER_WORKDIR/out $MLSCHED_AFTER_CHECKPOINT_DIR/c"
    waiting = cluster.submit(reader, after=first.id)
    (tmp_path / "go").touch()
    assert waiting.wait(60).logs() == "model\nstate\n"
    assert cluster.submit(reader, after=first.id).wait(60).logs() == "model\nstate\n"
    elsewhere = cluster.submit(python("pass"), after=first.id, require={"node": "a"})
    assert elsewhere.wait(60).state == "succeeded"
    assert "no snapshot" in cluster.run("fetch", waiting.id, status=2).stderr

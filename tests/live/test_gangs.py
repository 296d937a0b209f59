import json
import socket

from tests.cluster import counted, frozen, gate, is_alive, printed, python, reaches, starts, until

MEET = """
import json, os, socket, time
names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "MLSCHED_ROLE", "PET_NNODES", "PET_NODE_RANK"
print(json.dumps([os.environ[name] for name in names]))
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    socket.create_server(address).accept()
    assert os.path.isdir(os.environ["MLSCHED_CHECKPOINT_DIR"]) and os.path.exists("data")
else:
    while socket.socket().connect_ex(address):
        time.sleep(0.05)
    print("loss 0.5")
"""


def test_ranks_find_each_other_and_share_a_snapshot(cluster, tmp_path):
    (tmp_path / "data").touch()
    job = cluster.submit(python(MEET), workers=1, servers=1, snapshot=True, cwd=tmp_path).wait(60)
    assert job.state == "succeeded", job.logs()
    assert [json.loads(job.logs(task=n).splitlines()[0]) for n in (0, 1)] == [
        ["0", "2", "0", "worker", "1", "0"],
        ["1", "2", "0", "server", "1", "1"],
    ]
    assert [point["loss"] for point in job.metrics()] == [0.5]
    assert "hold 2 workers" in cluster.run("submit", "--workers=3", "--", "true", status=2).stderr


def test_one_failed_rank_ends_the_others_and_is_named(cluster):
    script = 'if [ "$RANK" = 1 ]; then echo oops; exit 7; fi; sleep 600'
    job = cluster.submit(["sh", "-c", script], workers=2).wait(60)
    assert (job.state, job.reason, job.exit_code) == ("failed", "exit_code", 7)
    assert job.message.startswith("rank 1 on ")
    assert cluster.json("show", job.id)["log_tail"] == ["oops"]
    assert not any(task["pid"] and is_alive(task["pid"]) for task in job.tasks)


def test_after_waits_for_success(cluster, tmp_path):
    first = cluster.submit(gate(tmp_path / "open"))
    second = cluster.submit(["false"], after=first.id)
    third = cluster.json("submit", "--after", second.id.rpartition("-")[2], "--", "true")["id"]
    until(lambda: second.why()["waiting"] == f"after {first.id}")
    (tmp_path / "open").touch()
    assert cluster.client.job(third).wait(60).reason == "dependency_failed"
    assert second.refresh().started_at >= first.refresh().finished_at
    refused = cluster.run("submit", "--after", second.id, "--", "true", status=2)
    assert "would never run" in refused.stderr


def test_with_one_node_frozen_no_rank_starts_and_later_each_starts_once(make_cluster, tmp_path):
    cluster = make_cluster().up("--nodes=2", "--cpus=1", "--gpus=0", "--set=gang_timeout=1s")
    with frozen(cluster.pids("node")[1]):
        job = cluster.submit(counted(tmp_path / "starts", ["true"]), workers=2)
        reaches(job, "starting")
        first_key = cluster.redis.hkeys(f"mlsched:assigned:{job.tasks[0]['node']}")
        until(lambda: cluster.redis.hkeys(f"mlsched:assigned:{job.tasks[0]['node']}") != first_key)
        assert starts(tmp_path / "starts") == []
    assert (job.wait(60).state, job.attempts) == ("succeeded", 1)
    assert (
        len({node for node, _ in starts(tmp_path / "starts")})
        == len(starts(tmp_path / "starts"))
        == 2
    )


def test_a_port_that_an_outsider_holds_is_not_given_out():
    from mlsched_workers.drivers.gang import port_is_free

    with socket.create_server(("127.0.0.1", 0)) as outsider:
        assert not port_is_free(port := outsider.getsockname()[1])
    assert port_is_free(port)


def test_the_helpers_batch_size_reaches_a_running_job(cluster):
    script = """
import itertools, time, mlsched
from mlsched.runtime.reporting import read_control
for step in itertools.count(1):
    mlsched.report(step, batch_size=32, iteration_seconds=0.05, noise_scale=1e5)
    if int(read_control("batch") or 0) > 32:
        print("larger")
    time.sleep(0.05)
"""
    job = cluster.submit(python(script), batch="32:512")
    printed(job, "larger")
    assert job.refresh().attempts == 1

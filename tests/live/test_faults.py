"""Daemons, disks and events that fail."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from mlsched import Unreachable
from mlsched.model.family import Family
from mlsched.model.settings import Settings
from mlsched.scheduling.state import Changes
from mlsched.serving.deployment import Rollout
from mlsched.store import keys, tables
from mlsched.store.connection import connect
from mlsched.store.inbox import Batch
from mlsched.store.leader import LeaderStore, NotLeader
from tests.cluster import (
    counted,
    frozen,
    gate,
    is_alive,
    needs_root,
    python,
    reaches,
    starts,
    until,
)

IMPATIENT = ("--set=node_timeout=5s", "--set=requeue_after=5s", "--set=retry_delay=0.1s")


@pytest.mark.timeout(300)
def test_a_short_run_of_chaos_breaks_no_guarantee():
    script = Path(__file__).parents[2] / "benchmarks" / "chaos.py"
    run = subprocess.run(
        [sys.executable, script, "--jobs=60", "--faults=16", "--seed=1", "--longest-freeze=7"],
        stdout=subprocess.PIPE,
        text=True,
    )
    assert run.returncode == 0, run.stdout
    result = json.loads(run.stdout)
    assert result["acknowledged"] >= 60
    assert len(result["faults"]) == 16


def test_a_daemon_stops_whichever_of_its_threads_gets_the_signal(tmp_path):
    """The kernel picks another than the main one just after a freeze, for instance."""
    (script := tmp_path / "daemon.py").write_text(
        "import signal, threading, time\n"
        "from mlsched.daemon.process import Daemon\n"
        "def receive():\n"
        "    while signal.getsignal(15) == signal.SIG_DFL: time.sleep(0.1)\n"
        "    signal.pthread_kill(threading.get_ident(), 15)\n"
        "threading.Thread(target=receive).start()\n"
        "Daemon(None).run_until_stopped(lambda: None)\n"
    )
    assert subprocess.run([sys.executable, script], timeout=30).returncode == 0


def test_a_daemon_that_is_told_to_stop_while_it_starts_afresh_stops(tmp_path):
    (script := tmp_path / "daemon.py").write_text(
        "import os, sys\n"
        "from mlsched.daemon.process import Daemon\n"
        "if os.environ.get('AGAIN'): sys.exit('it started again')\n"
        "os.environ['AGAIN'] = '1'\n"
        "(daemon := Daemon(None)).start_afresh()\n"
        "daemon.run_until_stopped(lambda: os.kill(os.getpid(), 15))\n"
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode in (0, -15), run.stderr


def test_redis_is_killed_under_load_and_no_id_or_job_is_lost(make_cluster, tmp_path):
    cluster = make_cluster().up("--cpus=2")
    others = cluster.pids("scheduler") + cluster.pids("node")
    ids = []
    for _ in range(2):
        ids += [cluster.submit(counted(tmp_path / "starts", ["true"])).id for _ in range(40)]
        cluster.kill("redis")
    cluster.run("wait", *ids)
    assert len(set(ids)) == len(starts(tmp_path / "starts")) == 80
    assert cluster.pids("scheduler") + cluster.pids("node") == others


def test_a_job_that_ends_during_an_outage_keeps_its_true_end_time(make_cluster, tmp_path):
    cluster = make_cluster().up()
    job = reaches(
        cluster.submit(
            ["sh", "-c", 'until [ -e "$0" ]; do sleep 0.05; done; date +%s.%N', tmp_path / "go"]
        ),
        "running",
    )
    pid = job.tasks[0]["pid"]
    with frozen(*cluster.pids("redis"), *cluster.pids("scheduler")):
        (tmp_path / "go").touch()
        until(lambda: not is_alive(pid))
        assert "no answer" in cluster.run("status", status=3).stderr
        assert "no answer" in cluster.run("submit", "--", "true", status=3).stderr
    assert job.wait(60).finished_at == pytest.approx(float(job.logs()), abs=1.5)


def test_after_a_reboot_restartable_jobs_run_again_and_others_do_not(make_cluster, tmp_path):
    cluster = make_cluster().up("--cpus=2", *IMPATIENT)
    paths = [tmp_path / name for name in ("plain", "restartable", "queued")]
    plain, restartable, queued = (
        cluster.submit(
            counted(path, gate(tmp_path / "go")), retries=int(path.name == "restartable")
        ).id
        for path in paths
    )
    until(lambda: starts(paths[0]) and starts(paths[1]))
    manager = psutil.Process(cluster.pids("redis")[0]).parent()
    everything = [manager, *manager.children(recursive=True)]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in everything:
            with suppress(psutil.NoSuchProcess):
                act(process)
    until(lambda: not any(is_alive(process.pid) for process in everything))
    for claim in cluster.home.glob("nodes/*/*/tasks/*/claimed.json"):
        claim.write_text(json.dumps(json.loads(claim.read_text()) | {"boot": "the one before"}))
    (tmp_path / "go").touch()
    cluster.up("--cpus=2", *IMPATIENT)
    jobs = cluster.json("wait", plain, restartable, queued, status=1)
    assert [job["reason"] for job in jobs] == ["node_lost", None, None]
    assert [len(starts(path)) for path in paths] == [1, 2, 1]


def test_a_standby_takes_over_from_a_frozen_leader_which_then_stands_by(make_cluster, tmp_path):
    cluster = make_cluster().up()
    standby = cluster.spawn("scheduler")
    assert "standing by" in standby.stderr.readline()
    with frozen(*cluster.pids("scheduler")):
        reaches(cluster.submit(counted(tmp_path / "starts", ["true"])), "succeeded")
        leader = cluster.redis.get(keys.LEASE)
    until(lambda: "standing by" in (cluster.home / "logs/scheduler.log").read_text())
    assert (cluster.redis.get(keys.LEASE), len(starts(tmp_path / "starts"))) == (leader, 1)


def test_a_replaced_leader_and_a_late_commit_write_nothing(make_cluster):
    cluster = make_cluster().up("--nodes=0")
    old, new = (LeaderStore(connect(cluster.url)) for _ in range(2))
    change = Changes(families={"x": Family()})
    with frozen(*cluster.pids("scheduler")):
        for store in (old, new):
            cluster.redis.delete(keys.LEASE)
            assert store.acquire()
            store.load(Settings(), "", None)
        assert not old.acquire()
        with pytest.raises(NotLeader):
            old.commit(change, Batch())
        with pytest.raises(Unreachable, match="taken over"):
            tables.write(old.write_aside, "rollouts", "ann-1", Rollout())
        assert not cluster.redis.exists(keys.table("rollouts"))
        behind = cluster.redis.get(keys.LEADER)
        new.renew()
        cluster.redis.set(keys.LEADER, behind)  # as on a replica that missed the last write
        with pytest.raises(Unreachable):
            new.commit(change, Batch())
        assert not cluster.redis.exists(keys.FAMILIES)
        cluster.redis.delete(keys.LEASE)


def test_malformed_events_are_set_aside_and_shown_and_block_nothing(make_cluster):
    cluster = make_cluster().up()
    user, node = cluster.submit(["true"]).wait(60).user, next(iter(cluster.node_states()))
    junk = [
        {"x": b"\xff"},
        {"v": 1, "event": "{"},
        {"v": 2, "event": "{}"},
        {"v": 1, "event": "[" * 9999},
        {"v": 1, "number": "x"},
    ]
    for stream in (
        keys.user_events(user),
        keys.node_events(node),
        keys.node_reports(node),
        keys.ADMIN_EVENTS,
    ):
        for fields in junk:
            cluster.redis.xadd(stream, fields)
    cluster.redis.xadd(
        keys.JOIN_EVENTS,
        {
            "v": 1,
            "event": json.dumps(
                {"type": "EnrolRequested", "node": "*", "password_sha256": "0" * 64}
            ),
        },
    )
    cluster.redis.xadd(keys.user_events(user), {"v": 1, "number": 900, "spec": "not json"})
    reaches(cluster.submit(["true"]), "succeeded")
    assert cluster.client.job(900).reason == "rejected"
    until(lambda: len(cluster.json("info")["set_aside"]) == 21)
    assert "21 could not be used" in cluster.run("doctor").stdout


def test_lost_and_repeated_events_change_nothing(make_cluster, tmp_path):
    cluster = make_cluster().up()
    stream = keys.node_events(next(iter(cluster.node_states())))
    job = reaches(cluster.submit(counted(tmp_path / "starts", gate(tmp_path / "go"))), "running")
    with frozen(*cluster.pids("scheduler")):
        cluster.submit(counted(tmp_path / "starts", ["true"]))
        for _, fields in cluster.redis.xrange(keys.user_events(job.user)):
            cluster.redis.xadd(keys.user_events(job.user), fields)
        (tmp_path / "go").touch()
        until(lambda: b"TaskEnded" in repr(cluster.redis.xrange(stream)).encode())
        cluster.redis.xtrim(stream, 0, approximate=False)
    cluster.run("wait", 1, 2)
    assert (len(cluster.client.jobs()), len(starts(tmp_path / "starts"))) == (2, 2)


def test_a_frozen_node_keeps_one_job_and_loses_the_other_to_a_second_node(make_cluster, tmp_path):
    cluster = make_cluster().up("--nodes=0", *IMPATIENT)
    node = cluster.join(cluster.url, "first", "--cpus=2")
    plain = cluster.submit(counted(tmp_path / "plain", gate(tmp_path / "go")))
    moved = cluster.submit(counted(tmp_path / "moved", gate(tmp_path / "go")), preemptible=True)
    reaches(plain, "running"), reaches(moved, "running")
    cluster.join(cluster.url, "second")
    with frozen(node.pid):
        until(lambda: len(starts(tmp_path / "moved")) == 2)
        shown = cluster.json("show", plain.id)
        assert (shown["state"], shown["unreachable"]) == ("running", True)
    (_, stale), (where, _) = starts(tmp_path / "moved")
    until(lambda: not is_alive(stale))
    (tmp_path / "go").touch()
    cluster.run("wait", plain.id, moved.id)
    assert (where, len(starts(tmp_path / "plain"))) == ("second", 1)


def test_a_long_stall_of_the_scheduler_loses_no_node(make_cluster, tmp_path):
    cluster = make_cluster().up(*IMPATIENT)
    job = reaches(cluster.submit(gate(tmp_path / "go"), retries=1), "running")
    with frozen(*cluster.pids("scheduler")):
        until(lambda: cluster.redis.xlen(keys.node_events(job.tasks[0]["node"])) >= 5)
    reaches(cluster.submit(["true"]), "succeeded")
    (tmp_path / "go").touch()
    assert (job.wait(60).state, job.attempts) == ("succeeded", 1)


def test_a_forgotten_nodes_job_fails_and_is_killed_when_the_node_returns(make_cluster):
    cluster = make_cluster().up("--nodes=0", *IMPATIENT)
    node = cluster.join(cluster.url, "far")
    job = reaches(cluster.submit(["sleep", "600"]), "running")
    pid = job.tasks[0]["pid"]
    assert "is up" in cluster.run("forget", "far", status=2).stderr
    node.terminate()
    until(lambda: cluster.node_states() == {"far": "down"})
    cluster.run("forget", "far")
    assert (job.wait(60).reason, cluster.node_states()) == ("node_lost", {})
    cluster.join(cluster.url, "far")
    assert not is_alive(pid)


def test_drain_and_resume(cluster):
    (name,) = cluster.node_states()
    assert cluster.json("drain", name, "--reason=new fan")["reason"] == "new fan"
    try:
        job = cluster.submit(["true"])
        assert until(lambda: job.why()["obstacles"]) == {"node_down": 1}
    finally:
        cluster.run("resume", name)
    reaches(job, "succeeded")


def test_retries_and_keys(cluster, tmp_path):
    arguments = [
        "--key",
        tmp_path,
        "--retries=1",
        "--",
        "sh",
        "-c",
        "echo $MLSCHED_ATTEMPT; [ $MLSCHED_ATTEMPT = 2 ]",
    ]
    first = cluster.run("submit", *arguments).stdout.strip()
    assert cluster.run("logs", "-f", first).stdout == "1\n2\n"
    assert [each["reason"] for each in cluster.json("show", first)["history"]] == [
        "exit_code",
        None,
    ]
    again = cluster.run("submit", *arguments)
    assert (again.stdout.strip(), cluster.submit(["false"], key=str(tmp_path)).id) == (first, first)
    assert "nothing new" in again.stderr


def test_a_node_that_fails_every_launch_is_taken_out_of_use(make_cluster, tmp_path):
    cluster = make_cluster().up(f"--set=storage={tmp_path / 'shared'}")
    (tmp_path / "shared").rename(tmp_path / "unmounted")
    (tmp_path / "shared").touch()
    job = cluster.submit(["true"])
    until(lambda: "faulty" in cluster.node_states().values())
    (node,) = cluster.client.nodes()
    assert ("Not a directory" in node["reason"], job.refresh().state) == (True, "queued")
    (tmp_path / "shared").unlink()
    (tmp_path / "unmounted").rename(tmp_path / "shared")
    cluster.run("resume", node["name"])
    assert (job.wait(60).state, job.attempts) == ("succeeded", 1)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", disk]).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@needs_root
def test_a_full_disk_under_everything_loses_nothing(small_disk, make_cluster, tmp_path):
    cluster = make_cluster("disk/home").up("--cpus=1")
    noisy = ["sh", "-c", 'until [ -e "$0" ]; do seq 999; sleep 0.05; done', tmp_path / "go"]
    running = reaches(cluster.submit(counted(tmp_path / "starts", noisy)), "running")
    pid, acknowledged = running.tasks[0]["pid"], [running.id]
    with suppress(OSError), (small_disk / "filler").open("wb", buffering=0) as filler:
        while filler.write(b"x" * 4096):
            pass
    # The store has room of its own, until that too is used up.
    assert cluster.submit(["true"], hold=True).cancel().wait(60).state == "cancelled"
    assert running.id in cluster.run("status").stdout
    assert re.search(r"problem +home", cluster.run("doctor", status=1).stdout)
    with pytest.raises(Unreachable):
        acknowledged.extend(
            cluster.submit(["true"], env={"LARGE": str(n) * 20_000}).id for n in range(1000)
        )
    assert is_alive(pid)
    (tmp_path / "go").touch()
    until(lambda: not is_alive(pid))
    os.unlink(small_disk / "filler")
    until(lambda: cluster.spawn("nodes").wait() == 0)
    cluster.run("wait", *acknowledged)
    assert [job.attempts for job in map(cluster.client.job, acknowledged)] == [1] * len(
        acknowledged
    )


@needs_root
def test_a_node_with_a_full_disk_says_so_and_recovers_by_itself(small_disk, make_cluster):
    cluster = make_cluster().up("--nodes=0")
    env = {"MLSCHED_HOME": str(small_disk), "MLSCHED_URL": cluster.url}
    cluster.spawn("node", env=env, stderr=subprocess.DEVNULL)
    until(cluster.node_states)
    (small_disk / "filler").write_bytes(b"x" * (35 << 20))
    assert "disk is full" in until(lambda: cluster.client.nodes()[0]["reason"])
    job = cluster.submit(["true"])
    assert until(lambda: job.why()["obstacles"]) == {"node_down": 1}
    (small_disk / "filler").unlink()
    reaches(job, "succeeded")


@pytest.mark.parametrize("unfinished", [b"", b"*3\r\n$3\r\nSET\r\n$1"])
def test_zeros_that_a_power_cut_left_in_the_store_are_dropped(make_cluster, unfinished):
    cluster = make_cluster().up("--nodes=0")
    job = cluster.submit(["true"])
    cluster.run("down")
    (path,) = cluster.home.glob("redis/appendonlydir/*.incr.aof")
    path.write_bytes(damaged := path.read_bytes() + unfinished + bytes(3_000_000))
    assert cluster.up().client.job(job.id).wait(60).state == "succeeded"
    assert [copy.read_bytes() for copy in cluster.home.glob("redis/*.before-*")] == [damaged]


@pytest.mark.parametrize("end", ["time_limit", "cancelled", None])
def test_a_supervisor_that_was_stopped_is_woken(cluster, end):
    script = "sleep 0.5; kill -STOP $PPID; echo stopped" + "; sleep 600" * bool(end)
    job = cluster.submit(["sh", "-c", script], time="3s" if end == "time_limit" else None)
    if end == "cancelled":
        supervisor = psutil.Process(reaches(job, "running").tasks[0]["pid"]).parent()
        until(lambda: supervisor.status() == "stopped" or "stopped" in job.logs())
        job.cancel()
    assert job.wait(60).reason == end


def test_a_machine_without_time_zone_data_runs_jobs(make_cluster):
    cluster = make_cluster(env={"PYTHONTZPATH": ""}).up()
    assert cluster.submit(["true"]).wait(60).state == "succeeded"


def test_a_slow_start_is_waited_for(make_cluster):
    impatient = (
        "import sys; from mlsched.local import control; from mlsched.cli.main import main; "
        "control.SLOW_SECONDS = control.DETACHED_SECONDS = 0.01; sys.exit(main())"
    )
    up = make_cluster().spawn("up", program=python(impatient))
    assert "still waiting" in next(line for line in up.stderr if not line.startswith("{"))
    assert "is up" in next(line for line in up.stderr if not line.startswith("{"))

"""`up`, `down` and `restart`, and the daemons behind them."""

import json
import os
import stat
import subprocess
import urllib.request

import psutil

from tests.cluster import frozen, gate, is_alive, reaches, until


def test_up_opens_no_port_and_down_leaves_no_process(make_cluster):
    cluster = make_cluster().up("--nodes=2")
    processes = cluster.json("info")["processes"]
    assert [each["role"] for each in processes] == ["redis", "scheduler", "node", "node"]
    assert not any(psutil.Process(each["pid"]).net_connections("inet") for each in processes)
    assert stat.S_IMODE(os.stat(cluster.home / "redis/socket").st_mode) == 0o600
    first, second = (set(node["cores"]) for node in cluster.client.nodes())
    assert first | second == os.sched_getaffinity(0)
    assert first.isdisjoint(second) or len(first | second) == 1
    manager = psutil.Process(processes[0]["pid"]).parent()
    everything = [manager, *manager.children(recursive=True)]
    cluster.run("down")
    until(lambda: not any(is_alive(process.pid) for process in everything))
    assert all(
        json.loads(line)["event"]
        for line in (cluster.home / "logs/scheduler.log").read_text().splitlines()
    )


def test_down_refuses_while_jobs_run_and_keeps_the_queue_and_history(make_cluster):
    cluster = make_cluster().up("--nodes=2", "--cpus=1")
    done = cluster.submit(["echo", "kept"]).wait(60)
    running = [reaches(cluster.submit(["sleep", "600"]), "running") for _ in range(2)]
    queued, pid = cluster.submit(["true"]), running[0].tasks[0]["pid"]
    assert "--cancel" in cluster.run("down", status=1).stderr
    assert cluster.json("down", "--cancel")["cancelled"] == [job.id for job in running]
    assert not is_alive(pid)
    cluster.up()
    client = cluster.client
    assert (client.job(queued.id).wait(60).state, client.job(queued.id).attempts) == (
        "succeeded",
        1,
    )
    assert (client.job(done.id).logs(), client.job(running[0].id).state) == ("kept\n", "cancelled")
    assert (len(client.nodes()), cluster.submit(["true"]).id[-2:]) == (1, "-5")


def test_restart_leaves_jobs_running_and_reads_the_settings_again(make_cluster, tmp_path):
    cluster = make_cluster().up()
    job = reaches(cluster.submit(gate(tmp_path / "go")), "running")
    before = cluster.json("info")["processes"]
    (cluster.home / "config.toml").write_text("snapshot_limit = 'huge'")
    assert "snapshot_limit" in cluster.run("restart", status=2).stderr
    (cluster.home / "config.toml").write_text("node_env = true")
    cluster.run("restart")
    assert not any(is_alive(process["pid"]) for process in before)
    assert is_alive(job.refresh().tasks[0]["pid"])
    (tmp_path / "go").touch()
    assert (job.wait(60).state, job.attempts) == ("succeeded", 1)
    assert cluster.run("run", "--", "printenv", "MINE", env={"MINE": "1"}, status=1).stdout == ""


def test_each_daemon_that_dies_is_started_again(make_cluster, tmp_path):
    cluster = make_cluster().up("--cpus=2")
    job = reaches(cluster.submit(gate(tmp_path / "go")), "running")
    for role in ("node", "redis", "scheduler"):
        cluster.kill(role)
        reaches(cluster.submit(["true"]), "succeeded")
    (tmp_path / "go").touch()
    assert (job.wait(60).state, job.attempts) == ("succeeded", 1)


def test_submit_status_and_cancel_work_without_a_scheduler(make_cluster, tmp_path):
    cluster = make_cluster().up()
    with frozen(*cluster.pids("scheduler")):
        kept, dropped = cluster.submit(["true"]), cluster.submit(["touch", tmp_path / "ran"])
        cluster.run("cancel", dropped.id)
        assert [job["state"] for job in cluster.json("status")] == ["queued", "cancelled"]
    assert (kept.wait(60).state, dropped.wait(60).state) == ("succeeded", "cancelled")
    assert not (tmp_path / "ran").exists()


def test_when_a_supervisor_dies_its_job_is_ended(cluster):
    job = reaches(
        cluster.submit(["sh", "-c", "setsid sleep 600 & exec env -i sleep 600"]), "running"
    )
    leader = psutil.Process(job.tasks[0]["pid"])
    (child,) = until(leader.children)
    leader.parent().kill()
    assert (job.wait(60).state, job.reason) == ("failed", "supervisor_lost")
    assert not is_alive(leader.pid)
    assert not is_alive(child.pid)


def test_up_in_the_foreground_stops_on_a_signal_and_the_next_up_takes_jobs_back(
    make_cluster, tmp_path
):
    cluster = make_cluster()
    foreground = cluster.spawn("up", "--json", stderr=subprocess.DEVNULL)
    assert foreground.stdout.readline() == "{\n"
    job_id = reaches(cluster.submit(gate(tmp_path / "go")), "running").id
    foreground.terminate()
    assert foreground.wait(60) == 0
    assert "still has jobs" in cluster.run("up", "--detach", "--nodes=2", status=2).stderr
    (tmp_path / "go").touch()
    assert cluster.up().client.job(job_id).wait(60).state == "succeeded"


def test_two_homes_do_not_collide_and_flower_shows_each_role(make_cluster):
    one, other = (make_cluster(name).up("--flower") for name in ("one", "a long name " * 12))
    jobs = [cluster.submit(["echo", str(n)]) for n, cluster in enumerate((one, other))]
    assert [(job.wait(60).id[-2:], job.logs()) for job in jobs] == [("-1", "0\n"), ("-1", "1\n")]
    urls = [cluster.json("info")["flower_url"] for cluster in (one, other)]
    assert len(set(urls)) == 2

    def seen():
        one.submit(["true"]).wait(60)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        tasks = json.load(direct.open(f"{urls[0]}/api/tasks")).values()
        return {
            (task["worker"].partition("@")[0], task["name"])
            for task in tasks
            if task["state"] == "SUCCESS"
            and ("launch" not in task["name"] or task["args"].startswith(f"('{jobs[0].user}-"))
        }

    beats = {("scheduler", f"mlsched.beat.{name}") for name in ("schedule", "update_priorities")}
    until(
        lambda: (
            seen() >= beats | {("node", "mlsched.node.launch"), ("node", "mlsched.node.monitor")}
        )
    )
    (flower,) = one.pids("flower")
    listening = [
        c.laddr.ip for c in psutil.Process(flower).net_connections() if c.status == "LISTEN"
    ]
    assert listening == ["127.0.0.1"]

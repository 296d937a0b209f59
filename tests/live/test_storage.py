"""Limits, backups and the stored format."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
from msgspec.json import decode, encode

from mlsched import BadInput, Client, UnknownJob
from mlsched.errors import Refused
from mlsched.model import urls
from mlsched.model.arrays import ArrayRecord
from mlsched.model.family import Family
from mlsched.model.job import Job
from mlsched.model.settings import Settings
from mlsched.model.shares import Quota
from mlsched.store import backup, job_folders, keys, migrations, private, records, retention, use
from mlsched.store.connection import FormatMismatch, connect
from tests.cluster import free_port, frozen, gate, printed, reaches, until

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_full_queue_or_too_many_uploads_is_refused_with_or_without_a_scheduler(
    make_cluster, tmp_path
):
    cluster = make_cluster().up("--nodes=0", "--set=queue_limit=3", "--set=upload_limit=1M")
    (project := tmp_path / "project").mkdir()
    (project / "data").write_bytes(os.urandom(600_000))
    same_tree_twice = [cluster.submit(["true"], cwd=project, snapshot=True) for _ in range(2)]
    until(lambda: same_tree_twice[1].refresh().priority)
    with frozen(*cluster.pids("scheduler")):
        (project / "data").write_bytes(os.urandom(600_000))
        with pytest.raises(BadInput, match="upload_limit of 1M"):
            cluster.submit(["true"], cwd=project, snapshot=True)
        assert cluster.submit(["true"]).id.endswith("-3")
        assert "queue_limit" in cluster.run("submit", "--", "true", status=2).stderr
    with pytest.raises(BadInput, match="limit of 1M"):
        cluster.submit(["true"], require={f"k{n}": "x" * 100_000 for n in range(11)})


def test_redis_and_the_nodes_disk_stay_within_their_bounds(make_cluster, monkeypatch):
    cluster = make_cluster().up(
        "--set=history=8", "--set=output_cache=1M", "--set=node_log_limit=4M"
    )
    jobs = [cluster.submit(["seq", "100000"], key=str(n), env={"N": n}).wait(60) for n in range(12)]
    until(lambda: len(cluster.client.jobs(all=True)) == 8)
    with pytest.raises(UnknownJob):
        jobs[0].refresh()
    until(lambda: len(cluster.redis.keys("mlsched:out:*log")) <= 3)
    until(lambda: len(list(cluster.home.glob("nodes/*/*/tasks/*"))) <= 7)
    assert len(cluster.redis.keys("mlsched:user:*:key:*")) == 8
    assert cluster.json("show", jobs[6].id)["log_tail"][-1] == "100000"
    assert "no longer on the node's disk" in jobs[4].logs()

    assert cluster.redis.hlen(keys.finished_private(jobs[1].user)) == 8

    def blobs_left(upload_limit_mib):
        with frozen(*cluster.pids("scheduler")):
            manager = retention.Retention(connect(cluster.url))
            manager.reset([], [jobs[1].user])
            leader = cluster.redis.get(keys.LEADER).decode()
            manager.drop_unused_blobs(Settings(upload_limit_mib=upload_limit_mib), leader)
        return len(cluster.redis.keys("mlsched:user:*:blob:*"))

    monkeypatch.setattr(retention, "BLOB_SECONDS", 0)
    assert blobs_left(2048) == 12
    stored = int(cluster.redis.get(keys.blob_bytes(jobs[1].user)))
    monkeypatch.setattr(retention, "RERUN_SHARE", 0.3 * stored / 2**20)
    assert blobs_left(1) == 3
    assert jobs[-1].rerun().wait(60).state == "succeeded"
    with pytest.raises(BadInput, match="no longer stored"):
        jobs[6].rerun()
    monkeypatch.setattr(retention, "RERUN_SECONDS", 0)
    blobs_left(2048)
    assert cluster.redis.keys("mlsched:user:*:blob:*") == []
    assert cluster.redis.get(keys.blob_bytes(jobs[1].user)) == b"0"


@pytest.mark.parametrize("while_up", [True, False])
def test_a_backup_restores_history_queue_keys_and_users(make_cluster, tmp_path, while_up):
    old = make_cluster("old").up("--cpus=1")
    done = old.submit(["echo", "loss 0.5"], key="first").wait(60)
    running = reaches(old.submit(gate(tmp_path / "never")), "running")
    queued = old.submit(["printenv", "MINE"], env={"MINE": "kept"})
    node_url = old.run("user", "add", "spare", "--role=node").stdout.strip()
    if not while_up:
        old.run("down", "--cancel")
    old.run("backup", file := tmp_path / "backup")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600

    new = make_cluster("new")
    if while_up:
        new.up()
    new.run("restore", file)
    client = new.up().client
    assert (client.job(done.id).logs(), client.submit(["false"], key="first").id) == (
        "loss 0.5\n",
        done.id,
    )
    assert client.job(queued.id).wait(60).logs() == "kept\n"
    assert client.job(running.id).wait(60).reason == ("node_lost" if while_up else "cancelled")
    assert client.submit(["true"]).id.endswith("-4")
    new.join(node_url.replace("/old/", "/new/"), "spare")
    assert "of its own" in new.run("restore", file, status=2).stderr


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: data.rindex(b"\n", 0, -1)], "cut short"),
        (lambda data: data.replace(b"succeeded", b"cancelled"), "checksum"),
        (lambda data: data.replace(b'"mlsched_backup":1', b'"mlsched_backup":99'), "format 99"),
        (lambda data: b"\x89PNG", "not an mlsched backup"),
    ],
)
def test_a_bad_backup_is_refused_before_anything_is_made(make_cluster, tmp_path, damage, message):
    (tmp_path / "backup").write_bytes(damage((FIXTURES / "format-1/backup.jsonl").read_bytes()))
    cluster = make_cluster()
    assert message in cluster.run("restore", tmp_path / "backup", status=2).stderr
    assert not cluster.home.exists()


def holds(whole, part):
    """Whether JSON has all that other JSON has."""
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) >= len(part) and all(map(holds, whole, part))
    return whole == part


def test_jobs_of_format_1_open_whole(make_cluster, tmp_path, monkeypatch):
    """The fixture, from tests/fixtures/record.py, is never recorded again once it is released."""
    monkeypatch.setenv("LOGNAME", "admin")
    cluster, backup = make_cluster(), (FIXTURES / "format-1/backup.jsonl").read_bytes()
    (saved_on_windows := tmp_path / "backup").write_bytes(
        b"\xef\xbb\xbf" + backup.replace(b"\n", b"\r\n")
    )
    cluster.run("restore", saved_on_windows)
    shutil.copytree(FIXTURES / "format-1/nodes", tmp_path / "node-n1/nodes")
    cluster.up("--nodes=0", "--set=webhook.hosts=none", "--set=retry_delay=0")
    until(lambda: cluster.redis.xlen(keys.user_events("admin")) == 0)
    connection = connect(cluster.url)

    # A field that has been renamed would be dropped without a word.
    for key, kind in {keys.JOBS: Job, keys.ARRAYS: ArrayRecord, keys.FAMILIES: Family}.items():
        for raw in cluster.redis.hvals(key):
            assert holds(json.loads(encode(decode(raw, type=kind))), json.loads(raw))
    until(lambda: cluster.redis.hget(keys.CLUSTER, "curves_cursor") == b"done")
    (stored,) = (e for e in map(json.loads, backup.splitlines()) if e.get("key") == keys.JOBS)
    before = [decode(raw, type=Job) for raw in stored["value"][1::2]]
    curves = {job.id: job.progress.training for job in before if job.progress.training.points}
    assert {name: records.read_job(connection, name).progress.training for name in curves} == curves
    assert curves
    assert not any(b'"points"' in raw for raw in cluster.redis.hvals(keys.JOBS))
    assert records.stored_settings(connection).policy == "fifo"
    assert records.family(connection, "admin/fit").runs
    assert {name: node.drained for name, node in records.overview(connection).nodes.items()} == {
        "n1": None,
        "n2": "a new fan",
    }
    assert cluster.json("user", "list") == [{"name": "spare", "role": "node", "account": None}]
    recorded_on = int(cluster.client.job(1).finished_at // 86400)
    assert use.read(connection)[recorded_on, "admin", "cpus"] >= 1
    assert cluster.submit(["false"], key="once").id == "admin-1"

    cluster.join(cluster.url, "n1", "--cpus=3")
    jobs = {job.id.removeprefix("admin-"): job for job in cluster.client.jobs(all=True)}
    for job in jobs.values():
        if not job.name.startswith("held"):
            job.wait(60)
    assert {n: (j.name, j.refresh().state, j.reason, j.attempts) for n, j in jobs.items()} == {
        "1": ("finished", "succeeded", None, 1),
        "2": ("failed", "failed", "exit_code", 1),
        "3": ("retried", "succeeded", None, 2),
        "4": ("gang", "succeeded", None, 1),
        "5.0": ("array", "succeeded", None, 1),
        "5.1": ("array", "failed", "exit_code", 1),
        "6": ("ended-unread", "succeeded", None, 1),
        "7": ("ended-unheard", "succeeded", None, 1),
        "8": ("running", "succeeded", None, 2),
        "9": ("queued", "succeeded", None, 1),
        "10": ("dependent", "succeeded", None, 1),
        "11.0": ("sweep", "succeeded", None, 1),
        "11.1": ("sweep", "succeeded", None, 1),
        "12": ("held", "queued", None, 0),
        "13": ("held-unread", "queued", None, 0),
        "14": ("unread", "succeeded", None, 1),
        "15.0": ("array-unread", "succeeded", None, 1),
        "15.1": ("array-unread", "succeeded", None, 1),
        "16": ("cancelled-unread", "cancelled", "cancelled", 0),
    }
    assert [cluster.client.job(n).state for n in (5, 11)] == ["failed", "succeeded"]
    assert (jobs["2"].exit_code, jobs["2"].logs()) == (3, "no luck\n")
    assert [jobs["4"].logs(task=task) for task in (0, 1)] == ["0\n", "1\n"]
    for number, losses in ("1", [0.5, 0.25]), ("6", [0.125]), ("7", [0.125]):
        assert [point["loss"] for point in jobs[number].metrics()] == losses
    assert jobs["7"].logs() == "loss 0.125\n"
    assert "attempt 1\n" in jobs["8"].logs()
    assert jobs["9"].logs() == "frozen é too\n"
    spec = private.whole_spec(connection, records.read_job(connection, jobs["9"].id))
    assert spec.webhook == "https://hooks.invalid/queued"
    assert records.read_job(connection, jobs["10"].id).spec.after == ("admin-9",)
    assert jobs["10"].started_at >= jobs["9"].finished_at
    assert (jobs["11.1"].parameters, jobs["11.1"].logs()) == ({"rate": "0.2"}, "0.2\n")
    for held in jobs["12"], jobs["13"]:
        assert records.read_job(connection, held.id).held
        assert held.release().wait(60).state == "succeeded"
    assert cluster.submit(["true"]).id == "admin-17"
    assert records.set_aside(connection) == []


def test_users_of_format_1_open_whole(make_cluster):
    cluster = make_cluster()
    cluster.run("restore", FIXTURES / "format-1/users.jsonl")
    cluster.up("--nodes=0")
    assert cluster.json("user", "list") == [
        {"name": "ada", "role": "user", "account": "ada-unix"},
        {"name": "bo", "role": "admin", "account": "bo-unix"},
    ]
    assert records.overview(connect(cluster.url)).roster.quotas == {"ada": Quota(gpus=2, jobs=5)}

    def url_of(user):
        return urls.with_credentials(cluster.url, user, "of-a-fixture")

    with Client(url_of("ada")) as ada:
        until(lambda: cluster.redis.hexists(keys.JOBS, "ada-2"))
        assert [(job.name, job.state) for job in ada.jobs()] == [
            ("queued", "queued"),
            ("unread", "queued"),
        ]
        assert ada.submit(["true"]).id == "ada-3"
    with Client(url_of("bo")) as bo:
        assert bo.job("ada-1").cancel().wait(60).state == "cancelled"
    with pytest.raises(Refused):
        connect(url_of("gone"))


def test_a_newer_format_is_refused_by_clients_nodes_and_schedulers(make_cluster):
    cluster = make_cluster().up("--nodes=0")
    cluster.redis.hset(keys.CLUSTER, "format", keys.FORMAT + 1)
    for command in ("status", "node", "scheduler"):
        assert "upgrade this mlsched" in cluster.run(command, status=1).stderr
    cluster.redis.hset(keys.CLUSTER, "format", keys.FORMAT)


def test_older_data_is_migrated_step_by_step_or_refused(make_cluster, monkeypatch):
    cluster = make_cluster().up("--nodes=0")
    connection, stored = connect(cluster.url), keys.FORMAT
    monkeypatch.setattr(keys, "FORMAT", stored + 2)
    with pytest.raises(FormatMismatch, match="the scheduler first"):
        connect(cluster.url)
    with pytest.raises(FormatMismatch):
        migrations.upgrade(connection)
    for version in (stored, stored + 1):
        monkeypatch.setitem(migrations.STEPS, version, lambda _, v=version: [("RPUSH", "steps", v)])
    migrations.upgrade(connection)
    assert list(map(int, cluster.redis.lrange("steps", 0, -1))) == [stored, stored + 1]
    assert int(cluster.redis.hget(keys.CLUSTER, "format")) == stored + 2
    cluster.redis.hset(keys.CLUSTER, "format", stored)


def test_a_backup_holds_no_secret_of_a_finished_job(make_cluster, tmp_path):
    old = make_cluster("old").up("--cpus=1")
    hook = f"http://127.0.0.1:{free_port()}/s3cret-hook"
    done = old.submit(["true"], env={"TOKEN": "s3cret-env"}, webhook=hook).wait(60)
    old.submit(["true"], env={"TOKEN": "again"}).wait(60)
    old.redis.delete(keys.WEBHOOKS)
    with frozen(*old.pids("scheduler")):  # an unread submission names a finished job's blob
        unread = old.submit(["printenv", "TOKEN"], env={"TOKEN": "again"})
        old.run("backup", file := tmp_path / "backup")
    assert b"s3cret" not in repr(backup.parse(file.read_bytes().splitlines())).encode()
    (new := make_cluster("new")).run("restore", file)
    assert new.up().client.job(unread.id).wait(60).logs() == "again\n"
    assert "no longer stored" in new.run("rerun", done.id, status=2).stderr


def test_reading_a_log_does_not_grow_the_append_only_file(make_cluster):
    cluster = make_cluster().up("--cpus=1")
    job = cluster.submit(["seq", "1000000"]).wait(60)
    (path,) = cluster.home.glob("redis/appendonlydir/*.incr.aof")
    before = path.stat().st_size
    assert job.logs().count("\n") == 1_000_000
    assert path.stat().st_size - before < 500_000


def test_clean_deletes_only_the_folders_of_ones_own_finished_jobs(make_cluster, tmp_path):
    cluster = make_cluster().up("--cpus=2")
    (precious := tmp_path / "data").mkdir()
    (precious / "set").touch()
    save = f"cd $MLSCHED_CHECKPOINT_DIR; head -c 3000000 /dev/zero > a; ln -s {precious} link"
    done, resumed = (cluster.submit(["sh", "-c", save]).wait(60) for _ in "ab")
    resumed.rerun(resume=True, hold=True)
    running = cluster.submit(["sh", "-c", f"{save}; echo saved; sleep 600"])
    printed(running, "saved")
    (root,) = cluster.home.glob("jobs/*")
    for name in ("other-1", f"{done.user}-1-2", forgotten := f"{done.user}-999"):
        (root / name).mkdir()
    before = set(os.listdir(root))
    assert cluster.json("clean", "--older-than=1h") == []
    listed = {each["id"]: each["mib"] for each in cluster.json("clean", "--dry-run")}
    assert (listed, set(os.listdir(root))) == ({done.id: 3, forgotten: 0}, before)
    assert "deleted 2 folders" in cluster.run("clean").stderr
    assert set(os.listdir(root)) == before - listed.keys()
    assert (precious / "set").exists()
    in_use = job_folders.ask(
        connect(cluster.url), done.user, running.refresh().tasks[0]["node"], [running.id, "other-1"]
    )
    assert list(in_use) == []
    until(lambda: cluster.client.nodes()[0]["storage_free_mib"])

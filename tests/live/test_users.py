"""Several people on one cluster, with real ACL users, before and after a restart of Redis."""

import os
import pwd
import shlex
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import closing
from pathlib import Path

import msgspec
import psutil
import pytest
import redis

from mlsched import BadInput, Client, NotAllowed, Unreachable
from mlsched.model import events, urls
from mlsched.model.node import Reading
from mlsched.store import keys
from mlsched.store.connection import connect
from mlsched.store.node import NodeStore
from tests.cluster import LiveCluster, curl, free_port, needs_root, reaches, until
from tests.scenario import node_spec

ACCOUNTS = {"ann": "nobody", "bob": "daemon"}
SECRET = "s3cret-of-ann"


class Lab:
    def __init__(self, folder, cluster):
        self.folder, self.port = folder, free_port()
        self.cluster = cluster
        self.spool = f"--set=spool={folder / 'spool'}"
        up = cluster.json(
            "up", "--detach", "--nodes=0", "--flower", f"--listen=127.0.0.1:{self.port}"
        )
        self.flower_url, self.join_command = up["flower_url"], up["join_command"]
        self.urls = {"join": shlex.split(self.join_command)[0].removeprefix("MLSCHED_URL=")}
        for name, account in ACCOUNTS.items():
            self.urls[name] = cluster.run("user", "add", name, "--account", account).stdout.strip()
        for name, role in (("boss", "admin"), ("n1", "node"), ("n2", "node")):
            self.urls[name] = cluster.json("user", "add", name, "--role", role)["url"]
        self.node = cluster.join(self.urls["n1"], "n1", "--cpus=4", "--trust-all", self.spool)
        self.anns_job = reaches(
            self.submit("ann", "echo private; exec sleep 600", env={"TOKEN": SECRET}), "running"
        )
        until(self.anns_job.logs)

    def submit(self, user, script, **options):
        return Client(self.urls[user]).submit(["sh", "-c", script], **{"cwd": "/", **options})

    def run(self, user, *arguments, **options):
        return self.cluster.run(*arguments, env={"MLSCHED_URL": self.urls[user]}, **options)

    def key(self, pattern):
        return self.cluster.redis.keys(pattern)[0]


@pytest.fixture(scope="module")
def _lab():
    if os.geteuid() != 0:
        pytest.skip("needs root")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        with closing(LiveCluster(Path(folder, "home"), cwd="/")) as cluster:
            yield Lab(Path(folder), cluster)


@pytest.fixture(scope="module", params=["at first", "after a restart of Redis"])
def lab_twice(_lab, request):
    if request.param != "at first":
        # The scheduler would put the users back, so it is kept away until they have been tried.
        (scheduler,) = map(psutil.Process, _lab.cluster.pids("scheduler"))
        scheduler.suspend()
        _lab.cluster.kill("redis")
        assert redis.Redis.from_url(_lab.urls["bob"]).ping()
        scheduler.resume()
    return _lab


@pytest.fixture
def lab(_lab):
    return _lab


def assert_refused(url, commands):
    plain = redis.Redis.from_url(url)
    for command in commands:
        with pytest.raises(redis.ResponseError, match=r"(?i)no ?perm|can't (access|run)|ACL"):
            plain.execute_command(*command)


SNOOPING = [
    ("KEYS", "*"),
    ("SCAN", 0),
    ("RANDOMKEY",),
    ("MONITOR",),
    ("CONFIG", "GET", "*"),
    ("ACL", "LIST"),
    ("FLUSHALL",),
    ("CLIENT", "LIST"),
    ("SLOWLOG", "GET"),
    ("SYNC",),
]
TAKING_OVER = [
    ("ACL", "SETUSER", "x", "on"),
    ("HGETALL", keys.CREDENTIALS),
    ("XADD", keys.ADMIN_EVENTS, "*", "v", 1),
    ("HSET", keys.JOBS, "x", "y"),
    ("SET", keys.LEASE, "x"),
    ("HSET", keys.MEMBERS, "bob", "x"),
    ("LPUSH", keys.SCHEDULER_QUEUE, "x"),
    ("PUBLISH", "/0.celery.pidbox", "x"),
]


def test_a_plain_client_gives_a_user_nothing_of_anothers(lab_twice):
    lab, job = lab_twice, lab_twice.anns_job.id
    blob, log = lab.key("mlsched:user:ann:blob:*"), lab.key("mlsched:out:ann@*log")
    assert_refused(
        lab.urls["bob"],
        [
            ("XADD", keys.user_events("ann"), "*", "v", 1),
            ("INCR", keys.job_counter("ann")),
            ("SADD", keys.cancels("ann"), job),
            ("GET", blob),
            ("SET", blob, "x"),
            ("EVAL", "return redis.call('GET', ARGV[1])", 0, blob),
            ("XREAD", "STREAMS", log, 0),
            ("HGETALL", keys.assigned("n1")),
            ("LPUSH", keys.node_queue("n1"), "x"),
            ("XADD", keys.node_events("n1"), "*", "v", 1),
            ("PSUBSCRIBE", "*"),
            ("SUBSCRIBE", keys.output_chunk("n1", f"{job}.1.0", "log", 0)),
            ("SUBSCRIBE", keys.attachment_input("n1", f"{job}.1.0", "0" * 16)),
            ("PUBLISH", keys.attachment_input("n1", f"{job}.1.0", "0" * 16), "x"),
            ("SUBSCRIBE", keys.attachment_output("n1", f"{job}.1.0", "0" * 16)),
            ("DEL", keys.user_events("bob")),
            ("SET", keys.user_events("bob"), "not a stream"),
            *SNOOPING,
            *TAKING_OVER,
        ],
    )


def test_forged_events_on_ones_own_stream_do_nothing_to_another(lab_twice):
    lab, job = lab_twice, lab_twice.anns_job
    plain, task = redis.Redis.from_url(lab.urls["bob"]), f"{job.id}.1.0"
    chunks = lab.cluster.redis.pubsub(ignore_subscribe_messages=True)
    chunks.subscribe(keys.output_chunk("n1", task, "log", 0))
    for event in (
        events.CancelRequested(job.id),
        events.OutputRequested("n1", task, "log", 0),
        events.NodeForgotten("n1"),
    ):
        plain.xadd(keys.user_events("bob"), {"v": 1, "event": msgspec.json.encode(event)})
    assert reaches(lab.submit("bob", "true"), "succeeded").user == "bob"
    assert job.refresh().state == "running"
    assert [chunks.get_message(), chunks.get_message()] == [None, None]


def test_a_node_gets_nothing_of_another_nodes(lab_twice):
    lab = lab_twice
    assert_refused(
        lab.urls["n2"],
        [
            ("HGETALL", keys.assigned("n1")),
            ("XADD", keys.node_events("n1"), "*", "v", 1),
            ("XADD", lab.key("mlsched:out:ann@*log"), "*", "data", "x"),
            ("XREVRANGE", lab.key("mlsched:out:ann@*log"), "+", "-"),
            ("BRPOP", keys.node_queue("n1"), 1),
            ("HGETALL", keys.JOBS),
            ("XADD", keys.user_events("ann"), "*", "v", 1),
            *SNOOPING,
            *TAKING_OVER,
        ],
    )
    name = lab.key("mlsched:user:ann:blob:*").rpartition(b":")[2]
    assert name not in redis.Redis.from_url(lab.urls["bob"]).hget(keys.JOBS, lab.anns_job.id)
    assert "for node n2" in lab.run("n2", "node", "--name=n1", status=2).stderr


def test_nobody_gets_in_without_a_credential_and_joining_gives_nothing_else(lab_twice):
    with pytest.raises(Unreachable, match="credentials"):
        Client(f"redis://127.0.0.1:{lab_twice.port}")
    assert_refused(lab_twice.urls["join"], [("HGET", keys.JOBS, "ann-1"), *SNOOPING, *TAKING_OVER])


def test_the_cli_and_the_client_refuse_in_words(lab_twice):
    lab, job = lab_twice, lab_twice.anns_job.id
    for words in (
        ["cancel", job],
        ["logs", job],
        ["metrics", job],
        ["drain", "n1"],
        ["user", "add", "eve"],
        ["backup", lab.folder / "b"],
        ["node"],
    ):
        assert lab.run("bob", *words, status=2).stderr.count("\n") == 1
    with pytest.raises(NotAllowed, match="ann's job"):
        Client(lab.urls["bob"]).job(job).cancel()
    shown = lab.run("bob", "show", "--json", job).stdout
    assert ('"running"' in shown, SECRET in shown, '"log_tail": []' in shown) == (True, False, True)


def test_an_admin_may_read_and_cancel_anyones_job(lab):
    job = reaches(lab.submit("bob", "echo mine; exec sleep 600"), "running")
    until(lambda: lab.run("boss", "logs", job.id).stdout == "mine\n")
    lab.run("boss", "cancel", job.id)
    assert job.wait(60).state == "cancelled"


def test_ordinary_use_needs_no_right_that_the_roles_lack(lab):
    def refusals():
        return {(e["username"], e["object"], e["count"]) for e in lab.cluster.redis.acl_log(128)}

    before = refusals()
    job = lab.submit("ann", "seq 100000; echo loss 0.5", key="once").wait(60)
    assert (len(job.logs().split()), len(job.metrics())) == (100_002, 1)
    for words in (["status", "--all"], ["why", job.id], ["nodes"], ["info"], ["user", "list"]):
        lab.run("ann", *words)
    assert refusals() == before
    assert not any(user == "n1" and "kombu" in name for user, name, _ in before)


def test_a_user_may_sweep_hold_rerun_and_type_but_not_for_another(lab):
    array = lab.submit("bob", "echo $MLSCHED_ARRAY_INDEX; false", array="4-5", hold=True)
    assert array.update(urgency=7).release().wait(60).state == "failed"
    assert array.rerun().wait(60).logs().split("\n")[1::2] == ["4", "5"]
    shell = lab.run("bob", "run", "--pty", "--cwd=/", "--", "sh", "-c", "cat; tty")
    assert shell.stdout.startswith("/dev/pts/")
    for refused in (("hold", lab.anns_job.id), ("update", lab.anns_job.id, "--urgency=1")):
        assert "only its owner" in lab.run("bob", *refused, status=2).stderr
    assert "only its owner" in lab.run("ann", "rerun", array.id, status=2).stderr
    assert "for admins" in lab.run("bob", "quota", "bob", "--gpus=9", status=2).stderr
    assert "bob" in lab.run("ann", "usage").stdout


def test_the_curves_that_a_family_and_a_sweep_keep_are_their_owners_alone(lab):
    script = "for loss in 9.0 7.654321 6.0; do echo loss $loss; done; sleep $MLSCHED_ARRAY_INDEX"
    array = lab.submit("bob", script, array="0,600%1", stop="halving", steps=60)
    first = array.jobs()[0].wait(60)
    store = lab.cluster.redis
    assert all("7.65432" not in str(store.hgetall(key)) for key in (keys.FAMILIES, keys.ARRAYS))
    assert str(store.hgetall(keys.curves("bob"))).count("7.65432,") == 2
    assert Client(lab.urls["ann"]).job(first.id).why()["forecast"] is None
    lab.run("ann", "show", first.id)
    array.cancel().wait(60)
    assert not store.hexists(keys.curves("bob"), f"array {array.id}")


def test_a_removed_user_is_locked_out_for_good(lab):
    url = lab.cluster.run("user", "add", "eve").stdout.strip()
    connected = Client(url)
    assert "is taken" in lab.cluster.run("user", "add", "eve", status=2).stderr
    lab.cluster.run("user", "remove", "eve")
    with pytest.raises(Unreachable):
        connected.jobs()
    lab.cluster.kill("redis")
    with pytest.raises(Unreachable, match="credentials"):
        Client(url)


def test_the_printed_command_joins_a_node_under_a_credential_of_its_own(lab):
    env = {**lab.cluster.env, "MLSCHED_HOME": str(lab.folder / "joiner")}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    assert "is taken" in lab.run("join", "node", "--name=n1", status=2).stderr
    before = set(lab.cluster.node_states())
    for _ in range(2):  # the second time it finds its credential again
        node = subprocess.Popen(
            ["sh", "-c", f"exec env {lab.join_command}"], env=env, stderr=subprocess.DEVNULL
        )
        try:
            (name,) = until(
                lambda: [
                    n
                    for n, state in lab.cluster.node_states().items()
                    if n not in before and state == "up"
                ]
            )
        finally:
            node.terminate()
            node.wait()
        until(lambda name=name: lab.cluster.node_states()[name] == "down")
    assert {"name": name, "role": "node", "account": None} in lab.cluster.json("user", "list")
    lab.cluster.run("forget", name)


def test_a_node_that_has_joined_outlives_the_join_credential(make_cluster):
    cluster = make_cluster()
    joining = cluster.run("up", "--detach", "--nodes=0", f"--listen=127.0.0.1:{free_port()}").stdout
    url = shlex.split(joining)[0].removeprefix("MLSCHED_URL=")
    node = cluster.join(url, "far")
    cluster.run("user", "remove", "join")
    node.terminate()
    until(lambda: cluster.node_states() == {"far": "down"} and node.poll() is not None)
    cluster.join(url, "far")
    assert (
        "credentials"
        in cluster.run("node", "--name=new", env={"MLSCHED_URL": url}, status=3).stderr
    )


@needs_root
def test_a_task_placed_on_a_node_that_was_not_root_is_not_run_as_root(make_cluster, tmp_path):
    cluster = make_cluster().up("--nodes=0")
    url = cluster.run("user", "add", "ann", "--account=nobody").stdout.strip()
    store = NodeStore(connect(cluster.url), "far")
    store.register()
    store.publish([events.NodeJoined(node_spec("far", trust_all=True), Reading())])
    job = reaches(Client(url).submit(["id", "-un"], cwd="/"), "starting")
    with tempfile.TemporaryDirectory(dir="/tmp") as spool:
        cluster.join(cluster.url, "far", f"--set=spool={spool}")
        assert job.wait(60).logs() == "nobody\n"


def test_secrets_are_in_no_log_process_list_or_flower_page(lab):
    follower = lab.cluster.spawn("logs", "-f", lab.anns_job.id, "--url", lab.urls["ann"])
    assert follower.stdout.readline() == "private\n"
    manager = psutil.Process(lab.cluster.pids("redis")[0]).parent()
    processes = [
        manager,
        *manager.children(),
        psutil.Process(lab.node.pid),
        psutil.Process(follower.pid),
    ]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def page(path):
        return direct.open(lab.flower_url + path).read().decode()

    workers = until(lambda: "node@n1" in (text := page("/api/workers?refresh=1")) and text)
    pages = [workers, *map(page, ("/", "/broker", "/tasks", "/api/tasks", "/worker/node@n1"))]
    visible = "".join(
        [*pages, lab.cluster.daemon_logs(), *(" ".join(p.cmdline()) for p in processes)]
    )
    for secret in (
        SECRET,
        *(urls.credentials(url)[1] for url in (lab.cluster.url, *lab.urls.values())),
    ):
        assert secret not in visible


@needs_root
def test_a_root_node_runs_each_job_as_its_owners_account(lab):
    script = 'id -un; id -G; echo x > "$MLSCHED_CHECKPOINT_DIR/state"; echo "$HOME" > /dev/stdout'
    for user, account in ACCOUNTS.items():
        entry = pwd.getpwnam(account)
        job = reaches(lab.submit(user, script, node_env=True), "succeeded")
        assert job.logs().split() == [account, str(entry.pw_gid), entry.pw_dir]
        assert os.stat(job.tasks[0]["checkpoint_dir"]).st_uid == entry.pw_uid


@needs_root
def test_such_a_job_can_report_and_use_a_snapshot(lab):
    (project := lab.folder / "project").mkdir()
    (project / "train.py").write_text(
        "import mlsched\nwhile not mlsched.should_stop(): mlsched.report(loss=0.5)\n"
        "open('model', 'w')"
    )
    job = lab.submit(
        "ann", "/usr/bin/python3 train.py", cwd=project, snapshot=True, stop="target", target=1
    )
    assert (reaches(job, "succeeded").exit_code, os.listdir(job.tasks[0]["workdir"])) == (
        0,
        ["model"],
    )


@needs_root
def test_a_job_reaches_neither_its_nodes_credential_nor_anothers_files(lab):
    anns = lab.anns_job.refresh().tasks[0]
    (hidden := lab.folder / "closed" / "open").mkdir(parents=True)
    hidden.parent.chmod(0o700)
    paths = [f"/proc/{pid}/environ" for pid in (lab.node.pid, anns["pid"], "$PPID")]
    paths += [
        lab.folder / "node-n1/identity",
        lab.folder / "home/admin.json",
        f"{anns['checkpoint_dir']}/",
    ]
    log = lab.submit("bob", f"env; cat {' '.join(map(str, paths))}", node_env=True).wait(60).logs()
    assert log.count("Permission denied") == len(paths)
    assert "MLSCHED_URL" not in log
    assert "cannot enter" in lab.submit("bob", "true", cwd=hidden).wait(60).message


@needs_root
def test_no_job_runs_as_root_once_there_are_users(lab):
    with pytest.raises(BadInput, match="user add"):
        lab.cluster.submit(["true"])
    assert (
        "no job runs as root"
        in lab.cluster.run("user", "add", "sly", "--account=root", status=2).stderr
    )
    assert "no Unix account boss" in lab.submit("boss", "true").wait(60).message


@needs_root
def test_flower_asks_other_accounts_for_a_login(lab):
    name, password = urls.credentials(lab.urls["ann"])
    logins = ((), ("-u", f"{name}:wrong"), ("-u", f"{name}:{password}"))
    assert [curl(f"{lab.flower_url}/api/tasks", *login, user="nobody") for login in logins] == [
        "401",
        "401",
        "200",
    ]


def test_a_node_that_trusts_all_as_one_account_holds_only_a_nodes_credential(lab, tmp_path):
    as_anyone = "import os, sys; from mlsched.cli.main import main; os.geteuid = lambda: 1000; "
    program = (sys.executable, "-c", as_anyone + "sys.exit(main())")
    for url in (lab.cluster.url, lab.urls["boss"]):
        env = {"MLSCHED_URL": url, "MLSCHED_HOME": str(tmp_path)}
        refused = lab.cluster.run("node", "--trust-all", env=env, program=program, status=2)
        assert "admin's password" in refused.stderr

    with subprocess.Popen(["sh", "-c", "read line", "mlsched.local.keeper"], user=1000, stdin=-1):
        env["MLSCHED_URL"] = lab.urls["n2"]
        refused = lab.cluster.run("node", "--trust-all", env=env, program=program, status=2)
        assert "admin's password" in refused.stderr

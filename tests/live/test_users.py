"""What each role may do, with real ACL users, before and after a restart of Redis."""

import urllib.request

import msgspec
import psutil
import pytest
import redis

from mlsched import Client, NotAllowed, Unreachable
from mlsched.model import events, urls
from mlsched.store import keys
from tests.cluster import reaches, until
from tests.live.lab import SECRET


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

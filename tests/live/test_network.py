"""Nodes that are cut off, TLS, and failover through Sentinel."""

import shlex
import shutil
import socket
import subprocess
import sys
import uuid
from functools import partial

import pytest
import redis

from mlsched import Client, Unreachable
from mlsched.local import tls
from mlsched.local.home import Home
from mlsched.model import urls
from mlsched.store.connection import connect
from mlsched.store.node import NodeStore
from tests.cluster import (
    MLSCHED,
    counted,
    curl,
    free_port,
    frozen,
    gate,
    is_alive,
    needs_root,
    python,
    reaches,
    starts,
    until,
)
from tests.serving.deployed import Deployed, model

needs_system_redis = pytest.mark.skipif(
    not shutil.which("redis-server"), reason="needs redis-server"
)


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def namespaces():
    """A head and two nodes, joined by a bridge that lies inside the head's namespace."""
    names = head, *nodes = [f"mlsched-{uuid.uuid4().hex[:8]}" for _ in range(3)]
    try:
        for name in names:
            ip("netns", "add", name)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("cannot make network namespaces")
    ip("-n", head, "link", "set", "lo", "up")
    ip("-n", head, "link", "add", "bridge0", "address", "02:00:00:00:00:01", "up", "type", "bridge")
    ip("-n", head, "link", "add", "nowhere", "type", "bridge")  # it stays down
    ip("-n", head, "address", "add", "192.0.2.1/24", "dev", "bridge0")
    for number, name in enumerate(nodes, start=2):
        ip(
            "-n",
            head,
            "link",
            "add",
            f"port{number}",
            "up",
            "master",
            "bridge0",
            "type",
            "veth",
            "peer",
            "name",
            "eth0",
            "netns",
            name,
        )
        ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "eth0")
        ip("-n", name, "link", "set", "eth0", "up")
    yield [("nsenter", f"--net=/run/netns/{name}", *MLSCHED) for name in names], head
    for name in names:
        ip("netns", "delete", name)


@needs_root
def test_a_node_is_cut_off_and_healed(namespaces, make_cluster, tmp_path):
    (in_head, in_first, in_second), head = namespaces
    cluster = make_cluster(program=in_head)
    settings = ("--set=node_timeout=5s", "--set=requeue_after=5s", "--set=retry_delay=0s")
    joining = cluster.run(
        "up", "--detach", "--nodes=0", "--listen=192.0.2.1:6380", *settings
    ).stdout
    url = shlex.split(joining)[0].removeprefix("MLSCHED_URL=")
    cluster.join(url, "first", "--cpus=3", program=in_first)
    paths = {name: tmp_path / name for name in ("ends", "stays", "moves", "later")}
    ends = cluster.submit(counted(paths["ends"], gate(tmp_path / "cut")))
    stays = cluster.submit(counted(paths["stays"], gate(tmp_path / "go")))
    moves = cluster.submit(counted(paths["moves"], gate(tmp_path / "go")), retries=1, cwd=tmp_path)
    for job in (ends, stays, moves):
        reaches(job, "running")
    cluster.join(url, "second", "--cpus=1", program=in_second)

    ip(
        "-n", head, "link", "set", "port2", "master", "nowhere"
    )  # packets vanish, and nobody is told
    (tmp_path / "cut").touch()
    until(lambda: len(starts(paths["moves"])) == 2)
    assert [job.refresh().state for job in (ends, stays)] == ["running", "running"]
    assert cluster.node_states() == {"first": "unreachable", "second": "up"}
    (_, stale), (where, _) = starts(paths["moves"])
    assert not is_alive(stale)
    # It needs the stale attempt's core too, and fails if that process still lives.
    later = cluster.submit(counted(paths["later"], ["sh", "-c", f"! kill -0 {stale}"]), cpus=2)

    ip("-n", head, "link", "set", "port2", "master", "bridge0")
    reaches(later, "succeeded")
    (tmp_path / "go").touch()
    cluster.run("wait", ends.id, stays.id, moves.id)
    assert (where, [len(starts(path)) for path in paths.values()]) == ("second", [1, 1, 2, 1])
    assert ends.refresh().finished_at == pytest.approx((tmp_path / "cut").stat().st_mtime, abs=2)
    assert not any(is_alive(pid) for path in paths.values() for _, pid in starts(path))


@needs_system_redis
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_carries_nodes_and_clients_and_an_unknown_certificate_is_refused(
    make_cluster, tmp_path
):
    cert, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = (
        "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext "
        "subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        ["openssl", *request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    own = [
        f"--set=tls.{name}={path}" for name, path in (("cert", cert), ("key", key), ("ca", cert))
    ]
    cluster = make_cluster()
    joining = cluster.run("up", "--detach", "--nodes=0", f"--listen=127.0.0.1:{port}", *own).stdout
    url = shlex.split(joining)[0].removeprefix("MLSCHED_URL=")
    assert url.startswith("rediss://")
    cluster.join(url, "far")
    job = cluster.submit(["seq", "100000"]).wait(60)
    assert len(job.logs().split()) == 100_000  # fetching the start takes a Celery task
    with pytest.raises(Unreachable, match="certificate"):
        Client(url.partition("?")[0])


@pytest.fixture
def servers(tmp_path):
    started = []

    def start(name, *lines, sentinel=False):
        port = free_port()
        (folder := tmp_path / name).mkdir()
        (folder / "conf").write_text("\n".join([f"port {port}", "bind 127.0.0.1", *lines]))
        command = ["redis-server", folder / "conf", *["--sentinel"] * sentinel]
        started.append(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL))
        return port, started[-1]

    yield start
    for server in started:
        server.kill()
        server.wait()


def answers(client):
    try:
        return client.ping()
    except redis.ConnectionError:
        return False


@needs_system_redis
def test_jobs_and_users_survive_a_failover(servers, make_cluster, tmp_path):
    common = ("requirepass pw", "masterauth pw", "appendonly yes", "repl-diskless-sync-delay 0")
    first, master = servers("first", *common)
    second, follower = servers("second", *common, f"replicaof 127.0.0.1 {first}")
    replica = redis.Redis(port=second, password="pw")
    until(lambda: answers(replica) and replica.info()["master_link_status"] == "up")
    watch = (
        f"monitor lab 127.0.0.1 {first} 1",
        "auth-pass lab pw",
        "down-after-milliseconds lab 3000",
    )
    sentinel, _ = servers("sentinel", *(f"sentinel {line}" for line in watch), sentinel=True)
    url = f"sentinel://:pw@127.0.0.1:{free_port()},127.0.0.1:{sentinel}/lab"
    cluster = make_cluster(env={"MLSCHED_URL": url})
    until(
        lambda: (
            cluster.spawn("nodes").wait() == 0 and redis.Redis(port=sentinel).sentinel_slaves("lab")
        )
    )
    cluster.up("--cpus=1")
    spare_node = cluster.run("user", "add", "spare", "--role=node").stdout.strip()
    running = reaches(
        cluster.submit(counted(tmp_path / "starts", gate(tmp_path / "go"))), "running"
    )
    queued = cluster.submit(counted(tmp_path / "starts", ["seq", "100000"]))
    with frozen(follower.pid):
        assert "no replica" in cluster.run("submit", "--hold", "--", "true", status=3).stderr
        store = NodeStore(connect(url), "spare")
        assert not store.is_replicated()
    until(store.is_replicated)
    offset = redis.Redis(port=first, password="pw").info()["master_repl_offset"]
    until(lambda: replica.info()["slave_repl_offset"] >= offset)

    master.kill()
    (tmp_path / "go").touch()
    until(lambda: replica.info()["role"] == "master" and cluster.spawn("nodes").wait() == 0)
    cluster.run("wait", running.id, queued.id)
    assert len(starts(tmp_path / "starts")) == 2
    assert len(cluster.run("logs", queued.id).stdout.split()) == 100_000
    cluster.join(spare_node, "spare")


@needs_root
def test_a_first_worker_on_the_head_machine_is_reached_by_the_others(namespaces, make_cluster):
    (in_head, in_other, _), _ = namespaces
    cluster = make_cluster(program=in_head)
    up = cluster.json("up", "--detach", "--nodes=0", "--listen=192.0.2.1:6380")
    cluster.join(cluster.url, "a-head", "--cpus=1", program=in_head)
    url = shlex.split(up["join_command"])[0].removeprefix("MLSCHED_URL=")
    cluster.join(url, "b-other", "--cpus=1", program=in_other)
    meet = (
        "import os, socket, time\n"
        "at = os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT'])\n"
        "print(at[0], os.environ['NCCL_SOCKET_IFNAME'])\n"
        "if os.environ['RANK'] == '0': socket.create_server(at).accept(); exit()\n"
        "while socket.socket().connect_ex(at): time.sleep(0.05)"
    )
    job = cluster.submit(python(meet), workers=2).wait(60)
    assert [task["node"] for task in job.tasks] == ["a-head", "b-other"]
    assert [job.logs(task=n) for n in (0, 1)] == ["192.0.2.1 bridge0\n", "192.0.2.1 eth0\n"]


@needs_root
def test_off_loopback_it_is_encrypted_with_nothing_to_set_up(namespaces, make_cluster):
    (in_head, in_other, _), _ = namespaces
    cluster = make_cluster(program=in_head)
    up = cluster.json("up", "--detach", "--nodes=0", "--listen=192.0.2.1:6380")
    url = shlex.split(up["join_command"])[0].removeprefix("MLSCHED_URL=")
    cluster.join(url, "far", program=in_other)
    admin = cluster.json("user", "add", "far-admin", "--role=node")["url"]
    assert admin.startswith("rediss://")
    admin = urls.with_credentials(url, *urls.credentials(cluster.url))

    def run(url, *words, **options):
        return cluster.run(words[0], f"--url={url}", *words[1:], program=in_other, **options)

    assert len(run(admin, "run", "--", "seq", "500000").stdout.split()) == 500_000
    assert len(run(admin, "logs", "1").stdout.split()) == 500_000  # this takes a Celery task
    assert "fingerprint" in run(admin[:-64] + "0" * 64, "status", status=3).stderr
    run(admin.replace("rediss", "redis").partition("?")[0], "status", status=3)
    cluster.run("down")
    plain = cluster.json("up", "--detach", "--nodes=0", "--listen=192.0.2.1:6380", "--no-tls")
    assert "redis://join" in plain["join_command"]


@needs_root
def test_off_loopback_services_and_the_dashboard_speak_tls(namespaces, make_cluster):
    (in_head, in_other, _), _ = namespaces
    cluster = make_cluster(program=in_head, env={"MLSCHED_TOKEN": "sesame"}).up("--cpus=2")
    (plan := Deployed(cluster)).write(model("first"))
    plan.apply("--listen=192.0.2.1:8000")
    loaded = cluster.json("load", "first", "--rate=20", "--duration=0.5", "--sizes=8")
    assert (plan.url, loaded["answered"]) == ("https://192.0.2.1:8000", 10)
    assert "PRIVATE" not in cluster.run("show", "--json", plan.gateway.id).stdout
    web = cluster.spawn("web", "--host=192.0.2.1")
    assert tls.fingerprint(Home(cluster.home)) in web.stderr.readline()
    assert "https://192.0.2.1:8470" in web.stderr.readline()
    ask = partial(curl, through=in_other[:2])
    assert ask(f"{plan.url}/v2/health/ready", "--cacert", cluster.home / "shop.crt") == "200"
    assert ask("https://192.0.2.1:8470/metrics", "--insecure") == "401"
    assert ask("http://192.0.2.1:8000/v2/health/ready") == ask("http://192.0.2.1:8470/") == "000"


def test_celery_too_refuses_a_certificate_with_another_fingerprint(make_cluster):
    cluster, port = make_cluster().up("--nodes=0"), free_port()
    arguments = (tls.certificate(home := Home(cluster.home)), cluster.home / "redis/socket")
    cluster.spawn(*arguments, "127.0.0.1", port, program=(sys.executable, "-m", tls.__name__))
    url = urls.with_credentials(f"rediss://127.0.0.1:{port}", *urls.credentials(cluster.url))
    until(lambda: not socket.socket().connect_ex(("127.0.0.1", port)))
    code = "from mlsched.daemon.celery_app import make_app; import sys\n"
    code += "make_app(sys.argv[1]).connection().connect()"
    for fingerprint, status in (tls.fingerprint(home), 0), ("0" * 64, 1):
        command = [*python(code), f"{url}?ssl_fingerprint={fingerprint}"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, "whose fingerprint" in done.stderr) == (status, bool(status))

"""Any HTTP server as a service: real proxies, replicas and clients."""

import asyncio
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection, IncompleteRead
from pathlib import Path

import aiohttp
import psutil
import pytest

from mlsched.local.certificates import client_context, generate
from tests.cluster import curl, free_port, is_alive, needs_root, python, until
from tests.serving.service import TOKEN
from tests.surface.listing import check_json

SERVER = Path(__file__).parents[1] / "serving" / "http_server.py"


class Server:
    def __init__(self, cluster, folder, *flags):
        self.cluster, self.folder = cluster, folder
        command = [sys.executable, SERVER, folder, "$PORT"]
        started = json.loads(cluster.run("serve", "--json", *flags, "--", *command).stdout)
        check_json("Served", started)
        self.url, self.job = started["url"], cluster.client.job(started["id"])
        self.certificate, self.token = started["service"]["certificate"], started["token"]

    def connect(self):
        address = self.url.partition("://")[2]
        if self.certificate:
            return closing(HTTPSConnection(address, context=client_context(self.certificate)))
        return closing(HTTPConnection(address, timeout=120))

    def fetch(self, path="/", body=None, headers=TOKEN):
        with self.connect() as link:
            link.request("GET" if body is None else "POST", path, body, headers)
            return (response := link.getresponse()), json.loads(response.read() or "null")

    def pid(self, path="/"):
        response, about = self.fetch(path)
        assert response.status == 201, about
        return about["pid"]

    def replicas(self):
        return [job for job in self.cluster.client.jobs() if job.name.endswith(".replica")]

    def running(self):
        return [job for job in self.replicas() if job.state in ("queued", "starting", "running")]

    def waiting(self):
        return {int(path.name.partition("-")[2]) for path in self.folder.glob("waiting-*")}


@pytest.fixture
def with_token(make_cluster):
    return make_cluster(env={"MLSCHED_TOKEN": "sesame"}).up("--cpus=2", "--gpus=0")


def check_requests_arrive_as_sent_without_secrets(server):
    headers = TOKEN | {"Cookie": "mine=1; mlsched_token_1=other"}
    for body in b"x" * 10, b"x" * (3 << 20), iter([b"x"] * 7):
        response, about = server.fetch("/a%2Fb//c?q=%20+&q=2", body, headers)
        assert (response.status, about["path"]) == (201, "/a%2Fb//c?q=%20+&q=2")
        assert about["length"] == (len(body) if isinstance(body, bytes) else 7)
    assert response.headers.get_all("Set-Cookie") == ["a=1", "b=2"]
    assert about["headers"]["Cookie"] == "mine=1"
    assert "sesame" not in json.dumps(about)
    assert "MLSCHED_LAUNCHER_SECRET" not in about["variables"]


def check_who_may_call(server):
    for path in "/", "/.mlsched/replica", "/?mlsched_token=wrong":
        assert server.fetch(path, headers={})[0].status == 401
    response = server.fetch("/lab?a=1&mlsched_token=sesame", headers={})[0]
    assert (response.status, response.headers["Location"]) == (303, "/lab?a=1")
    browser = {"Cookie": response.headers["Set-Cookie"].partition(";")[0], "Authorization": "own"}
    assert server.fetch(headers=browser)[1]["headers"]["Authorization"] == "own"
    assert server.fetch(headers=browser | {"Origin": server.url})[0].status == 201
    assert server.fetch(headers=browser | {"Origin": "http://other.test"})[0].status == 403


def check_streams(server, headers=TOKEN):
    with server.connect() as link:
        link.request("GET", "/stream", headers=headers)
        response = link.getresponse()
        assert response.readline() == b"first\n"
        (server.folder / "go-on").touch()
        assert response.read() == b"second\n"

    async def talk():
        tls = client_context(server.certificate) if server.certificate else True
        async with aiohttp.ClientSession(headers=headers) as session:
            link = await session.ws_connect(f"{server.url}/ws", protocols=["a", "b"], ssl=tls)
            await link.send_str("é")
            await link.send_bytes(b"\0")
            await link.send_str("bye")
            return link.protocol, [message.data async for message in link], link.close_code

    assert asyncio.run(talk()) == ("b", ["éé", b"\0\0"], 4001)


def check_that_a_dead_or_sick_replica_is_replaced(server):
    with server.connect() as link:
        link.request("GET", "/stream?dies", headers=TOKEN)
        with pytest.raises(IncompleteRead):
            link.getresponse().read()
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(server.pid, "/?waits=a")
        (first,) = until(server.waiting)
        writing = pool.submit(server.fetch, "/?waits=a", b"once")
        (server.folder / f"waiting-{first}").unlink()
        until(server.waiting)
        os.kill(first, signal.SIGKILL)
        assert writing.result()[0].status == 502
        (server.folder / "a").touch()
        second = reading.result()
        assert second != first
    (server.folder / f"sick-{second}").touch()
    until(lambda: not is_alive(second))
    assert server.pid() != second


def test_a_server_from_start_to_cancel(with_token, tmp_path):
    server = Server(with_token, tmp_path, "--name=web", "--health=/health")
    check_requests_arrive_as_sent_without_secrets(server)
    check_who_may_call(server)
    check_streams(server)
    check_that_a_dead_or_sick_replica_is_replaced(server)
    replica = server.pid()
    os.kill(server.job.refresh().tasks[0]["pid"], signal.SIGKILL)
    until(lambda: server.job.refresh().attempts == 2 and curl(server.url) == "401")
    assert server.pid() == replica
    assert "command" in with_token.run("load", "web", "--rate=1", status=2).stderr
    server.job.cancel().wait(60)
    until(lambda: not is_alive(replica))
    assert "Traceback" not in server.job.logs()


def test_replicas_follow_the_load_down_to_zero(with_token, tmp_path):
    server = Server(with_token, tmp_path, "--replicas=0:2", "--cool-down=1s", "--concurrency=1")
    with ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(server.pid, "/?waits=a") for _ in range(2)]
        until(lambda: server.cluster.json("show", server.job.id)["service"]["engines"] == 2)
        answers.append(pool.submit(server.pid, "/?waits=a"))
        until(lambda: len(server.waiting()) == 2)
        (tmp_path / "a").touch()
        assert len({answer.result() for answer in answers}) == 2
    assert with_token.submit(["true"], cpus=2).wait(60).state == "succeeded"
    assert server.pid() not in server.waiting()
    until(lambda: not server.running())
    (tmp_path / "broken").touch()
    response, about = server.fetch()
    assert (response.status, "cannot start" in about["error"]) == (503, True)


def test_a_replica_at_another_address_is_reached_through_its_relay(make_cluster, tmp_path):
    cluster = make_cluster(env={"MLSCHED_TOKEN": "sesame"}).up("--cpus=1", "--gpus=0")
    (pem := tmp_path / "own.pem").write_text(generate(["127.0.0.2"]))
    server = Server(cluster, tmp_path, f"--listen=127.0.0.2:{free_port()}", f"--tls-cert={pem}")
    check_requests_arrive_as_sent_without_secrets(server)
    check_streams(server)
    sidecar = psutil.Process(server.running()[0].tasks[0]["pid"])
    (relay,) = (each.laddr for each in sidecar.net_connections() if each.status == "LISTEN")
    assert curl(f"https://{relay.ip}:{relay.port}", "--insecure") == "401"


@needs_root
def test_without_a_token_a_server_answers_its_own_account_only(cluster, tmp_path):
    url = Server(cluster, tmp_path).url
    assert (curl(url), curl(url, user="nobody")) == ("201", "401")
    assert curl(url, "-H", "Origin: http://other.test") == "403"


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--", *python("raise SystemExit('no such model')")], 1, "no such model"),
        (["--", "no-such-program"], 1, "cannot run no-such-program"),
        (["--timeout=1s", "--", "sleep", "600"], 1, "did not answer in time"),
        (["--gpus=1", "--", "true"], 2, "GPU"),
        (["--slo=1s", "--", "true"], 2, "--slo is for a MODEL"),
        (["--replicas=0", "--", "true"], 2, "at least one"),
        (["wnd", "--replicas=2"], 2, "--replicas is for a COMMAND"),
        ([], 2, "either a MODEL"),
    ],
)
def test_a_server_that_cannot_start_says_why_and_leaves_nothing(cluster, arguments, status, cause):
    assert cause in cluster.run("serve", *arguments, status=status).stderr
    until(lambda: all(job.finished_at for job in cluster.client.jobs()))

"""The compose files. With no engine, each service's own command runs as a local process."""

import base64
import json
import os
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import yaml

from mlsched import Client, Unreachable
from mlsched.local.redis_server import find_server
from tests.cluster import free_port, reaches, until
from tests.live.test_web import ask

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
LONG_RUNNING = {name: service for name, service in SERVICES.items() if name != "setup"}


class Containers:
    """Volumes become folders, the network becomes loopback, and nothing else is changed."""

    def __init__(self, folder):
        self.folder = folder
        self.redis_port, self.flower_port, self.web_port = free_port(), free_port(), free_port()
        self.processes = {}
        (folder / "bin").mkdir()
        (folder / "bin/redis-server").symlink_to(shutil.which("redis-server") or find_server()[0])

    def localise(self, text, instance):
        service = SERVICES[instance.partition(".")[0]]
        for source, target, *_ in (volume.split(":") for volume in service["volumes"]):
            (self.folder / source).mkdir(exist_ok=True)
            text = text.replace(target, str(self.folder / source))
        for inside, here in {
            "/tmp/alive": f"{self.folder}/{instance}.alive",
            "//redis:": "//127.0.0.1:",
            "@redis:": "@127.0.0.1:",
            "0.0.0.0": "127.0.0.1",
            "$$": "$",
        }.items():
            text = text.replace(inside, here)
        ports = {"6379": self.redis_port, "5555": self.flower_port, "8470": self.web_port}
        for port, here in ports.items():
            text = text.replace(f":{port}/", f":{here}/").replace(f" {port} ", f" {here} ")
            text = str(here) if text == port else text
        return text

    def popen(self, instance, command):
        variables = SERVICES[instance.partition(".")[0]].get("environment", {})
        env = {name: self.localise(value, instance) for name, value in variables.items()}
        if env.get("MLSCHED_HOME") == "/var/lib/mlsched":
            env["MLSCHED_HOME"] = str(self.folder / instance)
        env["PATH"] = f"{self.folder}/bin:{Path(sys.executable).parent}:/usr/bin:/bin"
        env |= {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("LD_", "OPENBLAS_"))
        }
        with (self.folder / f"{instance}.log").open("ab") as log:
            words = [self.localise(word, instance) for word in command]
            return subprocess.Popen(words, env=env, cwd="/", stdout=log, stderr=log)

    def start(self, instance):
        self.processes[instance] = self.popen(
            instance, SERVICES[instance.partition(".")[0]]["command"]
        )
        return self.processes[instance]

    def is_healthy(self, instance):
        assert self.processes[instance].poll() is None, (
            self.folder / f"{instance}.log"
        ).read_text()
        kind, *test = SERVICES[instance.partition(".")[0]]["healthcheck"]["test"]
        return (
            self.popen(instance, ["sh", "-c", *test] if kind == "CMD-SHELL" else test).wait() == 0
        )


@pytest.fixture
def containers(tmp_path):
    if not shutil.which("redis-cli"):
        pytest.skip("Redis's health check needs redis-cli")
    containers = Containers(tmp_path)
    yield containers
    for process in reversed(containers.processes.values()):
        process.terminate()
        process.wait()


def test_services_are_unprivileged_checked_and_on_loopback():
    for name, service in LONG_RUNNING.items():
        assert (service["user"], service["init"], "healthcheck" in service) == (
            "1000:1000",
            True,
            True,
        ), name
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))


def test_workers_cannot_read_the_admins_password_or_the_store():
    mounted = {volume.partition(":")[0] for volume in SERVICES["worker"]["volumes"]}
    assert mounted.isdisjoint({"secrets", "redis"})


def test_the_image_is_built_from_files_that_exist_and_are_sent():
    sent = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    lines = [line.split() for line in (ROOT / "Dockerfile").read_text().splitlines()]
    copied = {source for words in lines if words[:1] == ["COPY"] for source in words[1:-1]}
    assert copied == sent
    assert all((ROOT / source).exists() for source in copied)


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_compose_accepts_the_files():
    files = ["-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml"]
    config = subprocess.check_output(
        ["docker-compose", *files, "config", "--format=json"], cwd=ROOT
    )
    (device,) = json.loads(config)["services"]["worker"]["deploy"]["resources"]["reservations"][
        "devices"
    ]
    assert device["driver"] == "nvidia"


def test_a_job_runs_through_the_services_own_commands(containers, tmp_path):
    assert containers.start("setup").wait() == 0
    password = (tmp_path / "secrets/redis-password").read_text()
    assert containers.start("setup").wait() == 0
    assert (tmp_path / "secrets/redis-password").read_text() == password
    containers.start("redis")
    until(lambda: containers.is_healthy("redis"))
    (appended,) = (tmp_path / "redis/appendonlydir").glob("*.incr.aof")
    until(lambda: appended.stat().st_blocks > 1000)  # room that no checkpoint can take
    containers.processes["redis"].terminate()
    assert containers.processes["redis"].wait() == 0
    appended.write_bytes(appended.read_bytes() + bytes(4096))  # as after a power cut
    containers.start("redis")
    until(lambda: containers.is_healthy("redis"))
    with pytest.raises(Unreachable, match="credentials"):
        Client(f"redis://127.0.0.1:{containers.redis_port}")
    for instance in (instances := ("scheduler", "flower", "web")):
        containers.start(instance)
    until(lambda: all(map(containers.is_healthy, instances)))

    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(
        "import torch; torch.save(torch.ones(1), 'model.pt'); print('loss 0.5')"
    )
    with Client(f"redis://:{password}@127.0.0.1:{containers.redis_port}") as client:
        job = client.submit(["python", "train.py"], cwd=project)
        shutil.rmtree(project)
        containers.start("worker.a")
        until(lambda: containers.is_healthy("worker.a"))
        assert reaches(job, "succeeded").metrics()[0]["loss"] == 0.5
        assert len(list((tmp_path / "outputs").glob(f"*/{job.id}/work/model.pt"))) == 1
        if len(os.sched_getaffinity(0)) > 1:
            containers.start("worker.b")
            until(lambda: [node["state"] for node in client.nodes()] == ["up", "up"])
            first, second = client.nodes()
            assert (first["name"], second["name"]) == ("worker-1", "worker-2")
            assert set(first["cores"]).isdisjoint(second["cores"])

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(f"http://127.0.0.1:{containers.flower_port}/api/tasks")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        direct.open(request)
    login = b"mlsched:" + (tmp_path / "secrets/flower-password").read_bytes()
    request.add_header("Authorization", f"Basic {base64.b64encode(login).decode()}")
    assert password not in direct.open(request).read().decode()
    web = f"http://127.0.0.1:{containers.web_port}"
    assert "token" in ask(web, "/api/login", {"name": "default", "password": password})[1]

"""The compose file as it ships, under Docker, used from outside the guest."""

import base64
import json
from contextlib import suppress

import pytest

from mlsched import Client, MlschedError
from tests.live.test_web import ask
from tests.machines.guests import eventually

PORTS = {"redis": 6380, "flower": 5555, "web": 8470}
TRAINER = """
import os
for epoch in range(1, 6):
    print(f"epoch {epoch} loss {1 / epoch}")
open(os.environ["MLSCHED_CHECKPOINT_DIR"] + "/model", "w").write("weights")
"""


class Compose:
    def __init__(self, guest, ports):
        self.guest, self.ports, self._secrets = guest, ports, {}

    def run(self, arguments):
        return self.guest.run(f"cd /opt/src; docker compose {arguments}", seconds=2400)

    def secret(self, name):
        read = f"cd /opt/src; docker compose exec -T redis cat /secrets/{name}-password"
        if name not in self._secrets:
            self._secrets[name] = eventually(
                lambda: (r := self.guest.attempt(read)).returncode == 0 and r.stdout
            )
        return self._secrets[name]

    def client(self):
        return Client(f"redis://:{self.secret('redis')}@127.0.0.1:{self.ports['redis']}")

    def await_workers(self, count):
        def are_up():
            with suppress(MlschedError), self.client() as client:
                up = [node for node in client.nodes() if node["state"] == "up"]
                return len(up) == count and sum(node["cpus"] for node in up) == 2

        eventually(are_up, 900)


@pytest.fixture(scope="module")
def compose(boot):
    with boot("trixie") as (guest,):
        base = "--change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' /srv/python.tar"
        guest.run(f"docker import {base} python:3.11-slim-bookworm", seconds=1200)
        # The file publishes on loopback only, so the host comes in as a user would: through ssh.
        with guest.tunnels(PORTS) as ports:
            (compose := Compose(guest, ports)).run("build")
            yield compose
            assert "Traceback" not in compose.run("logs")


@pytest.fixture(scope="module")
def trained(compose, tmp_path_factory):
    compose.run("up --detach")
    compose.await_workers(1)
    (folder := tmp_path_factory.mktemp("project")).joinpath("train.py").write_text(TRAINER)
    with compose.client() as client:
        job = client.submit(["python", "train.py"], cwd=folder).wait(300)
        assert job.state == "succeeded", job.logs()
        return job.id


def test_a_jobs_output_appears_on_the_host(compose, trained):
    assert compose.guest.run(f"cat /opt/src/outputs/*/{trained}/checkpoints/model") == "weights"


def test_flower_shows_its_launch(compose, trained):
    login = base64.b64encode(f"mlsched:{compose.secret('flower')}".encode()).decode()
    flower = f"http://127.0.0.1:{compose.ports['flower']}"
    eventually(lambda: trained in ask(flower, "/api/tasks", Authorization=f"Basic {login}")[1])


def test_the_dashboard_has_its_curve(compose, trained):
    web = f"http://127.0.0.1:{compose.ports['web']}"
    login = ask(web, "/api/login", {"name": "default", "password": compose.secret("redis")})[1]
    page = ask(web, f"/api/job?id={trained}", Authorization=f"Bearer {json.loads(login)['token']}")
    assert [4, 0.25] in json.loads(page[1])["series"][0]["points"]


def test_jobs_have_the_compiler_that_torch_compile_needs(compose, trained):
    script = "echo '#include <Python.h>' | g++ -shared -fopenmp -I$0 -xc++ - -o $TMPDIR/a.so"
    with compose.client() as client:
        command = ["sh", "-c", script, "/usr/include/python3.11"]
        job = client.submit(command, cwd="/", snapshot=False).wait(300)
        assert job.state == "succeeded", job.logs()


def test_a_gpu_worker_whose_torch_cannot_use_cuda_refuses_to_start(compose):
    check = "run --rm --no-deps --entrypoint python worker -m mlsched.local.compose_gpu true"
    refused = compose.guest.attempt(f"cd /opt/src; docker compose {check}")
    assert (refused.returncode, "TORCH_INDEX" in refused.stderr) == (1, True), refused.stderr


def test_every_service_passes_its_health_check(compose, trained):
    passed = set()

    def all_have():
        listed = compose.run("ps --format '{{.Service}}={{.Health}}'").split()
        passed.update(each for each in listed if each.endswith("=healthy"))
        return len(passed) == 5

    eventually(all_have)


def test_more_workers_divide_the_machine(compose, trained):
    compose.run("up --detach --scale worker=2")
    compose.await_workers(2)
    with compose.client() as client:
        job = client.submit(["true"], workers=2, cwd="/", snapshot=False).wait(300)
        assert (job.state, len({task["node"] for task in job.tasks})) == ("succeeded", 2)


def test_nothing_is_lost_by_down_and_up(compose, trained):
    terms = {"cwd": "/", "snapshot": False}
    with compose.client() as client:
        held = client.submit(["echo", "kept"], hold=True, **terms).id
        script = '[ "$MLSCHED_ATTEMPT" = 2 ] || sleep 3000'
        running = client.submit(["sh", "-c", script], retries=1, **terms)
        eventually(lambda: running.refresh().state == "running")
    compose.run("down")
    compose.run("up --detach")
    compose.await_workers(1)
    with compose.client() as client:
        assert "epoch 5" in client.job(trained).logs()
        assert client.job(held).release().wait(300).logs() == "kept\n"
        assert client.job(running.id).wait(300).state == "succeeded"

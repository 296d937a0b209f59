"""Real gateways and engines, queried with NVIDIA's client."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.cluster import curl, needs_root, until
from tests.serving import oip
from tests.serving.own_model import CRASH, RAISE, SLEEP, inputs
from tests.serving.service import MODEL, TOKEN, Service
from tests.surface.listing import check_json


def check_answers(service):
    for size, binary in [(1, False), (17, True), (100, False), (1024, True)]:
        service.check(inputs(size), binary=binary)
    service.check(inputs(40), request_compression_algorithm="gzip")
    with oip.client(service.url) as client:
        assert client.is_server_ready()
        assert client.is_model_ready("own", "1", TOKEN)
        for name, headers, cause in [("own", None, "401.*token"), ("other", TOKEN, "404.*other")]:
            with pytest.raises(InferenceServerException, match=cause):
                client.get_model_metadata(name, headers=headers)
    assert service.fetch("/v2/health//infer", b"{}", {})[0] == 401
    assert service.fetch("/v2/models/own/infer")[0] == 405
    assert (
        service.fetch("/v2/models/own/infer", b"", TOKEN | {"Content-Length": "9" * 12})[0] == 413
    )
    assert re.match("400 .*limit is 1024", service.attempt(inputs(1025)))


def check_that_trouble_stays_with_its_query(service):
    """Slow queries hold the engines, so that those behind them are joined."""
    slow, good = [inputs(1, SLEEP, 0.2)] * 2, [inputs(2) for _ in range(3)]
    queries = [*slow, *good, inputs(1, RAISE), inputs(1, CRASH), *good]
    with ThreadPoolExecutor(len(queries)) as pool:
        answers = list(pool.map(service.attempt, queries))
    assert answers.pop(5) == "400 the model raised ValueError: asked to fail"
    assert answers.pop(5) == "500 this query kills or hangs its engine"
    assert set(answers) == {"200"}


def check_that_killed_engines_lose_nothing(service):
    engines = until(lambda: len(found := service.engines()) == 2 and found)
    assert all(psutil.Process(pid).cpu_affinity() == [core] for pid, core in engines.items())
    sizes = len(service.status()["sizes"])
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(service.attempt, [inputs(40, SLEEP, 0.05) for _ in range(16)])
        until(lambda: len(service.status()["sizes"]) > sizes)
        for pid in engines:
            os.kill(pid, signal.SIGKILL)
        assert set(answers) == {"200"}


def test_a_service_from_start_to_cancel(make_cluster):
    service = Service.on(make_cluster, "--slo=30s", "--cpus=2", "--batch-size=16")
    cluster = service.cluster
    check_answers(service)
    check_that_trouble_stays_with_its_query(service)
    check_that_killed_engines_lose_nothing(service)
    assert "already" in cluster.run("serve", MODEL, "--name=own", "--slo=1s", status=2).stderr
    loaded = cluster.json("load", "own", "--rate=100", "--duration=0.3", "--sizes=normal:40,9")
    check_json("Load", loaded)
    assert (loaded["sent"], loaded["answered"], loaded["holds"]) == (30, 30, True)

    gateway = psutil.Process(service.job.refresh().tasks[0]["pid"])
    processes = [gateway, *gateway.children(recursive=True)]
    cluster.run("cancel", service.job.id)
    assert service.job.wait(60).state == "cancelled"
    assert not psutil.wait_procs(processes, 60)[1]
    assert "Traceback" not in service.job.logs()


@needs_root
def test_without_a_token_it_answers_its_own_account_only(cluster):
    page = cluster.run("serve", MODEL, "--name=own", "--slo=30s").stdout.strip() + "/v2/models/own"
    assert curl(page) == "200"
    assert curl(page, user="nobody") == curl(page, "-H", "Host: rebound.test") == "401"


def test_under_overload_it_sheds_and_takes_another_core_and_then_gives_it_back(make_cluster):
    service = Service.on(
        make_cluster, "--slo=20ms", "--cpus=1:2", "--cool-down=1s", "--batch-size=1"
    )
    answers = set()

    def has_grown():
        answers.update(pool.map(service.attempt, [inputs(1, SLEEP, 0.05)] * 8))
        return len(answers) > 1 and len(service.engines()) == 2

    with ThreadPoolExecutor(8) as pool:
        until(has_grown)
    assert {answer[:14] for answer in answers} == {"200", "503 overloaded"}
    assert service.cluster.submit(["true"]).wait(60).state == "succeeded"
    assert (len(service.engines()), service.job.refresh().attempts) == (1, 1)

"""Real gateways and engines, queried with NVIDIA's client."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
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
    assert (
        "another --cpus" in cluster.run("serve", MODEL, "--name=own", "--cpus=1", status=2).stderr
    )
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


VERSION = """
import torch
def build():
    return (lambda {name}: {formula}), torch.ones(1, 1)
"""


def test_a_new_version_takes_over_without_a_failure_and_a_bad_one_does_not(make_cluster, tmp_path):
    cluster, is_over = make_cluster().up("--cpus=1", "--gpus=0"), threading.Event()

    def serve(file, formula, name="x", status=0):
        (tmp_path / file).write_text(VERSION.format(name=name, formula=formula))
        words = ("serve", f"{tmp_path / file}:build", "--name=own", "--cool-down=10m")
        return cluster.run(*words, status=status)

    def ask(value):
        with oip.client(url) as client:
            return oip.infer(client, "own", [np.full((1, 1), value, np.float32)])[0].item()

    def keep_asking():
        answers = []
        while not is_over.wait(0.02):
            answers.append(ask(4))
        return [answer for answer, _ in groupby(answers)]

    url = serve("one.py", "x + 1").stdout.strip()
    (job,) = cluster.client.jobs()
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(keep_asking)
        try:
            assert "SyntaxError" in serve("bad.py", ")", status=1).stderr
            assert "callers expect" in serve("bad.py", "y", name="y", status=1).stderr
            assert "NaN" in serve("bad.py", "(3 - x).sqrt()", status=1).stderr
            assert serve("two.py", "x + 2").stdout.strip() == url
            serve("late.py", "x + 3 + 0 * (9 - x).sqrt()")
            until(lambda: ask(4) == 7 and ask(10) == 12)
            assert ask(4) == 6
        finally:
            is_over.set()
        assert answers.result() in ([5, 6], [5, 6, 7], [5, 6, 7, 6])
    until(lambda: "NaN" in str(cluster.json("show", job.id)["service"]["refusal"]))
    gateway = psutil.Process(job.refresh().tasks[0]["pid"])
    until(lambda: len(gateway.children(recursive=True)) == 2)
    gateway.kill()
    until(lambda: job.refresh().attempts == 2 and curl(f"{url}/v2/health/ready") == "200")
    assert ask(4) == 6

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from mlsched.serving import models
from mlsched.serving.catalogue import BUILT_IN
from tests.cluster import until
from tests.serving import oip
from tests.serving.own_model import inputs
from tests.serving.service import Service

SIZES = (1, 2, 3, 31, 64, 165, 511, 1023, 1024)


@pytest.mark.parametrize("name", BUILT_IN)
def test_nvidias_client_gets_what_a_built_in_model_gives(cluster, name):
    url = cluster.json("serve", name, "--slo=1s", "--cpus=2", "--batch-size=48")["url"]
    module, example = models.build(name)
    with oip.client(url) as client:
        for size in SIZES:
            for binary in (True, False):
                oip.assert_same(client, name, module, [t[-size:] for t in example], binary)


@pytest.mark.parametrize("batch", [None, {}, {"max": 16}, {"min": 4, "max": 2048}])
def test_nvidias_client_gets_what_an_export_gives(cluster, tmp_path, batch):
    module = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 2))
    dynamic = None if batch is None else ({0: torch.export.Dim("items", **batch)},)
    program = torch.export.export(module, (torch.randn(8, 6),), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "my model.pt2")
    url = cluster.json("serve", tmp_path / "my model.pt2", "--slo=1s")["url"]
    with oip.client(url) as client:
        for size in SIZES:
            oip.assert_same(client, "my_model", module, [torch.randn(size, 6)])


def test_tuning_drops_no_real_query_and_its_result_outlasts_a_restart(make_cluster, tmp_path):
    service = Service.on(make_cluster, "--slo=200ms", "--cpus=2", "--batch-size=2", "--max-size=64")
    flags = "--sizes=60", "--duration=0.5", f"--plot={tmp_path}/plot.svg", "--json"
    tuner, answers = service.cluster.spawn("tune", "own", *flags), set()
    while tuner.poll() is None:
        answers.add(service.attempt(inputs(5)))
    tuned = json.loads(tuner.stdout.read())
    assert (answers, tuned["applied"], tuned["batch_size"] > 2) == ({"200"}, True, True)
    assert "batch size" in (tmp_path / "plot.svg").read_text()
    os.kill(service.job.refresh().tasks[0]["pid"], signal.SIGKILL)
    until(lambda: service.job.refresh().attempts == 2)
    until(lambda: service.cluster.json("show", service.job.id)["service"]["url"] == service.url)
    assert service.status()["setting"][0] == tuned["batch_size"]


def test_a_target_that_cannot_be_met_is_said_to_be(cluster):
    cluster.run("serve", "ncf", "--slo=0.01ms", "--max-size=16")
    assert "cannot be met" in cluster.run("tune", "ncf", status=1).stderr


def test_large_queries_go_to_an_accelerator_and_to_the_cores_if_it_dies(make_cluster):
    flags = "--slo=30s", "--gpus=1", "--threshold=10", "--env=MLSCHED_ACCELERATOR=cpu"
    service = Service.on(make_cluster, *flags, gpus=1)
    (device,) = (pid for pid, core in service.engines().items() if core is None)
    with ThreadPoolExecutor(1) as pool:
        os.kill(device, signal.SIGSTOP)
        large = pool.submit(service.attempt, inputs(10))
        for _ in range(50):
            service.check(inputs(9))
        assert not large.done()
        os.kill(device, signal.SIGKILL)
        assert large.result() == "200"
    until(lambda: None in service.engines().values())
    service.check(inputs(500))


def test_queries_are_answered_while_the_process_that_holds_the_weights_is_replaced(make_cluster):
    service = Service.on(make_cluster, "--slo=30s")
    (engine,) = service.engines()
    psutil.Process(engine).parent().kill()
    until(lambda: service.check(inputs(5)) and engine not in service.engines())
    service.check(inputs(5))


WASTEFUL = """
import time, torch

class Wasteful(torch.nn.Linear):
    def forward(self, x):
        began = time.process_time()
        while not torch.compiler.is_exporting() and time.process_time() < began + 0.005:
            pass
        return 1 * super().forward(x)

def build():
    return Wasteful(4, 2), (torch.rand(2, 4),)
"""


def test_tuning_moves_to_a_faster_backend_unless_its_answers_differ(cluster, tmp_path):
    (path := tmp_path / "wasteful.py").write_text(WASTEFUL)
    served = cluster.json("serve", f"{path}:build", "--slo=1s", "--max-size=2")
    path.write_text(WASTEFUL.replace("return 1 *", "return 2 *"))
    refused = cluster.run("tune", "wasteful", "--duration=0.1", "--json")
    assert json.loads(refused.stdout)["backend"] == "eager"
    assert "its outputs differ" in refused.stderr
    path.write_text(WASTEFUL)
    assert cluster.json("tune", "wasteful", "--duration=0.1")["backend"] == "onnx"
    os.kill(cluster.json("show", served["id"])["tasks"][0]["pid"], signal.SIGKILL)
    until(lambda: cluster.json("show", served["id"])["attempts"] == 2)
    until(lambda: cluster.json("show", served["id"])["service"]["url"], 60)
    again = cluster.json("tune", "wasteful", "--duration=0.1", "--dry-run")
    assert again["backend"] == "onnx"

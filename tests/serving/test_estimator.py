import json
import math

import msgspec
import numpy as np
import pytest
import torch
from plan_instances import as_toml
from torch import nn

from mlsched.cli.main import main
from mlsched.serving.engine.model import Model
from mlsched.serving.estimating import calibration, devices, regression
from mlsched.serving.estimating.estimator import overlap
from mlsched.serving.estimating.graph import Step
from mlsched.serving.estimating.subject import Subject
from mlsched.serving.estimating.work import VIEW, OperatorWork
from tests.surface.listing import check_json

T4 = devices.Device("t4", 8.1, 320, 16384)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MLSCHED_HOME", str(tmp_path))


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        assert main([*map(str, words), "--json"]) == status
        out, run.err = capsys.readouterr()
        return out and json.loads(out)

    return run


def subject(function, *example):
    return Subject(Model(function, example, {}))


def test_a_join_waits_for_its_latest_parent_and_long_operators_overlap_later_ones():
    steps = [Step(VIEW, parents, 0, 0, 0, None) for parents in [(), (0,), (0,), (2,), (1, 3)]]
    seconds, shares = np.array([1.0, 10, 2, 2, 1]), np.array([0.2, 0.3, 0.1, 0.4, 0.5])
    assert overlap(steps, seconds, shares) == pytest.approx((12, 0.7))
    assert overlap(steps[:2], seconds[:2], shares[:2]) == pytest.approx((11, 0.3))


def chain(x):
    return ((x * 2).relu_().t() + 1).sum()


def with_skip(x):
    early = x * 2
    return torch.nn.functional.dropout((early + 1).exp(), training=False) + early


def with_copy(x):
    return (x + 1).reshape(-1, 16, 16).transpose(1, 2).reshape(-1, 256)


def under_no_grad(x):
    with torch.enable_grad():
        return chain(x)


@pytest.mark.parametrize("function", [chain, with_skip, with_copy, under_no_grad])
def test_memory_follows_the_lifetimes_of_tensors(function):
    given = torch.rand(64, 256)
    found = subject(function, given[:2]).estimate(64, T4)
    true = calibration.peak_allocated(lambda: function(given))
    assert (found.peak_bytes, found.unknown) == (pytest.approx(given.nbytes + true, abs=64), [])


def test_python_holds_a_modules_arguments_until_it_returns():
    module = nn.Sequential(nn.ReLU(), nn.Sequential(nn.Tanh(), nn.Tanh(), nn.Tanh()))
    given = torch.rand(64, 256)
    true = calibration.peak_allocated(lambda: module(given))
    assert (
        subject(module, given).estimate(64, T4).peak_bytes
        == given.nbytes + true
        == 4 * given.nbytes
    )


def test_the_model_is_never_run():
    class Watched(nn.Linear):
        def forward(self, x):
            assert torch.compiler.is_exporting()
            return super().forward(x)

    found = subject(Watched(4096, 1024), torch.rand(2, 4096)).estimate(100_000, T4)
    assert found.latency_seconds() == pytest.approx(2 * 100_000 * 4096 * 1024 / 8.1e12, rel=0.01)
    assert (found.weight_bytes, found.compute) == (4 * 4097 * 1024, pytest.approx(100, abs=0.1))


def test_a_small_batch_leaves_most_of_a_gpu_and_loses_nothing_by_a_share():
    own = subject(nn.Linear(256, 256), torch.rand(2, 256))
    small, large = own.estimate(1, T4), own.estimate(50_000, T4)
    assert small.compute < 10 < 90 < large.compute
    assert small.latency_seconds(0.1) == small.latency_seconds()
    assert large.latency_seconds(0.5) > 1.8 * large.latency_seconds()


def test_an_unknown_operator_is_named_and_widens_the_error():
    given = torch.rand(2, 64)
    known = subject(lambda x: x.relu(), given).estimate(8, T4)
    odd = subject(lambda x: torch.fft.rfft(x.relu()).abs(), given).estimate(8, T4)
    assert (known.unknown, odd.unknown) == ([], ["fft_rfft"])
    assert odd.error > known.error + 0.1


def test_a_model_that_fixes_its_batch_size_as_it_is_traced_is_traced_for_each():
    own = subject(lambda x: torch.stack([row * 2 for row in x]), torch.rand(2, 1000))
    assert own.estimate(8, T4).peak_bytes == 4 * own.estimate(2, T4).peak_bytes


def test_a_regressor_learns_a_cliff_and_carries_on_beyond_its_samples():
    def work(size):
        return OperatorWork("f", size, size, (size,))

    def seconds(size):
        return (1e-6 + 1e-9 * size) * (1.5 + 0.5 * math.tanh(math.log(size / 1e5)))

    samples = [
        regression.Timing(work(n), seconds(n), int(3 * n)) for n in np.geomspace(10, 1e7, 60)
    ]
    sizes = np.array([33, 5e4, 3e6, 1e10])
    times, scratch = regression.fit(samples).predict(list(map(work, sizes)))
    assert times == pytest.approx(list(map(seconds, sizes)), rel=0.05)
    assert scratch == pytest.approx(3 * sizes, rel=0.05)


def test_calibration_replaces_the_roofline_and_covers_every_family(command, monkeypatch):
    monkeypatch.setattr(calibration, "_LONGEST_SECONDS", 0.0005)
    monkeypatch.setattr(calibration, "_MOST_BYTES", 4 << 20)
    threads = torch.get_num_threads()
    before = command("estimate", "dlrm-rmc1", "--batch=1,64")
    assert (before["method"], "never calibrated" in command.err) == ("roofline", True)
    check_json("Estimate", before)
    check_json("Calibration", saved := command("calibrate", "--duration=1ms"))
    families = {each["family"] for each in saved["operators"]}
    torch.set_num_threads(threads)
    after = command("estimate", "dlrm-rmc1", "--batch=1,64")
    assert (after["method"], after["unknown_operators"], command.err) == ("calibrated", [], "")
    assert {"conv", "matmul", "lstm", "gru", "attention", "embedding_bag", "view"} < families
    for old, new in zip(before["estimates"], after["estimates"], strict=True):
        assert 0 < new["latency_ms"] != old["latency_ms"]
        assert new["peak_memory_mib"] > after["weights_mib"] > 39
    assert command("estimate", "ncf", "--device=T4", "--batch=1")["method"] == "roofline"


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_an_export_is_estimated_as_it_would_be_served(command, tmp_path, is_dynamic):
    module, path = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Flatten(), nn.ReLU()), tmp_path / "m.pt2"
    shapes = [{0: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO}] if is_dynamic else None
    torch.export.save(
        torch.export.export(module, (torch.rand(4, 4, 500),), dynamic_shapes=shapes), path
    )
    one, four, eight = command("estimate", path, "--batch=1,4,8")["estimates"]
    assert four["peak_memory_mib"] * 2**20 == 4 * (104 + 4 * 4 * 500 + 2 * 4 * 8 * 498)
    assert (one["latency_ms"] < four["latency_ms"]) == is_dynamic
    assert (eight["latency_ms"] == 2 * four["latency_ms"]) != is_dynamic
    assert ("exported for just 4 items" in command.err) != is_dynamic


def test_a_plan_estimates_sources_from_beside_its_file(command, tmp_path):
    code = "import torch\nprint('hi')\ndef build(): return torch.nn.Linear(9, 9), torch.rand(2, 9)"
    (tmp_path / "own_linear.py").write_text(code)
    figures = {"tflops": 1, "bandwidth_gb_s": 100, "memory": "1G"}
    models = [{"name": n, "rate": 9, "slo_ms": 50, "source": "own_linear.py:build"} for n in "abc"]
    document = {"device": [{"name": "new", "price": 1} | figures], "model": models}
    (path := tmp_path / "plan.toml").write_text(as_toml(document))
    found = command("plan", path)
    assert (found["cost"], found["goodput"], found["rooflines"]) == (1, 27, ["new"])


def test_what_cannot_be_estimated_is_refused_with_its_cause(command, tmp_path):
    from tests.serving.service import MODEL

    def refusal(*words):
        return command(*words, status=2) or command.err

    assert "torch.export cannot trace it" in refusal("estimate", MODEL)
    assert "nothing is known of the device 't40'" in refusal("estimate", "ncf", "--device=t40")
    assert "finds no CUDA device cuda:99" in refusal("calibrate", "--device=cuda:99")
    devices.folder().mkdir()
    devices.path_of("cpu").write_text("{")
    assert "run `mlsched calibrate` again" in refusal("estimate", "ncf")
    devices.path_of("Tesla T4").write_bytes(
        msgspec.json.encode(devices.Device("Tesla T4", 5, 9, 7))
    )
    assert devices.find("t4", {}) == devices.Device("t4", 5, 9, 7)

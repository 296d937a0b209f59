import os
import time

import numpy as np
import pytest
import torch

from mlsched.serving.engine import choice
from mlsched.serving.engine.model import Model, Pipeline, with_processing
from mlsched.serving.engine.order import Order
from mlsched.serving.engine.runner import Runner


class Wasteful(torch.nn.Module):
    """It burns time in Python, which an exported graph leaves out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.layer = torch.nn.Embedding(50, 16), torch.nn.Linear(16, 3)
        self.calls = 0

    def scores(self, ids):
        return self.layer(self.table(ids).mean(1))

    def forward(self, ids):
        self.calls, began = self.calls + 1, time.process_time()
        while time.process_time() < began + 0.01:
            pass
        return {"scores": self.scores(ids)}


class BranchesOnLength(Wasteful):
    def scores(self, ids):
        return -super().scores(ids) if ids.shape[1] > 500 else super().scores(ids)


class BranchesOnValues(Wasteful):
    def scores(self, ids):
        return -super().scores(ids) if ids.max() == 49 else super().scores(ids)


def ids(items, length):
    return np.random.default_rng(0).integers(40, size=(items, length))


def choose(model, *backends, tolerance=0.0, spare_bytes=1 << 40):
    if not isinstance(model, Model):
        model = Model(model.eval(), (torch.tensor(ids(2, 6)),), {})
    order = Order("", backends=backends, tolerance=tolerance, spare_bytes=spare_bytes)
    return (runner := Runner(model)), choice.choose(runner, order)


def assert_agrees(runner, module, given):
    expected = module.scores(torch.tensor(given)).detach()
    np.testing.assert_allclose(runner.run([given])[0], expected, atol=1e-5)


def test_onnx_runtime_takes_what_the_export_holds_for_and_torch_takes_the_rest():
    runner, contenders = choose(module := BranchesOnLength(), "onnx")
    assert [each.backend for each in contenders] == ["onnx", "eager"]
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    module.calls = 0
    for shape in (1, 1), (1, 6), (6, 6), (70, 500):
        assert_agrees(runner, module, ids(*shape))
    assert module.calls == 0
    assert_agrees(runner, module, ids(2, 501))
    for outside in 50, -1:
        with pytest.raises(IndexError):
            runner.run([np.array([[1, outside]])])


def test_processing_stays_around_another_backend():
    def before(text):
        return torch.tensor([[len(each) % 50, 7] for each in text])

    pipeline = Pipeline(before, module := Wasteful().eval(), lambda x: x["scores"][:, 0], "cpu")
    runner, contenders = choose(with_processing(pipeline, {"text": ["a", "bc"]}, "cpu"), "onnx")
    expected, module.calls = pipeline(["four"]).detach(), 0
    np.testing.assert_allclose(runner.run([np.array([b"four"], object)])[0], expected, atol=1e-5)
    assert (contenders[0].backend, module.calls) == ("onnx", 0)


def test_a_network_whose_path_depends_on_values_stays_eager():
    runner, (first, second) = choose(module := BranchesOnValues(), "onnx")
    assert (first.backend, second.seconds) == ("eager", None)
    assert "data-dependent" in second.cause
    assert_agrees(runner, module, np.array([[1, 49]]))


def test_int8_is_a_contender_only_within_the_tolerance():
    module = Wasteful()
    for tolerance, is_allowed in (0.1, True), (1e-5, False):
        found = {each.backend: each for each in choose(module, "int8", tolerance=tolerance)[1]}
        assert bool(found["int8"].seconds) == is_allowed
    assert "differ from eager torch's by over 1e-05" in found["int8"].cause
    assert type(module.layer) is torch.nn.Linear


def test_no_backend_is_made_without_the_memory_for_it():
    assert "100M is free" in choose(Wasteful(), "onnx", spare_bytes=100 << 20)[1][1].cause

import copy

import numpy as np
import pytest
import torch
from torch import nn

from mlsched.serving.engine.model import Model
from mlsched.serving.engine.order import Order
from mlsched.serving.engine.sources import load
from mlsched.serving.merging import merger, weights
from mlsched.serving.merging.merger import Merged
from tests.serving.tunes import stranger, tune


@pytest.fixture(autouse=True)
def any_gain_will_do(monkeypatch):
    monkeypatch.setattr(merger, "LEAST_SPEEDUP", 0)


def as_models(built):
    return [Model(module.eval(), example, {}) for module, example in built]


def merge(built, sizes=None):
    """Also checks it against copies of the modules, on fresh inputs and for any subset."""
    originals = [copy.deepcopy(module).eval() for module, _ in built]
    merged = Merged(as_models(built), sizes or [2] * len(built))
    for chosen in range(len(built)), [len(built) - 1, 0], [1]:
        shape = built[0][1][0].shape[1:]
        batches = {m: [np.random.rand(1 + 2 * m, *shape).astype("f")] for m in chosen}
        found = (
            merged.run_joined(batches, merged.joint) if merged.joint else merged.run_apart(batches)
        )
        for m, (given,) in batches.items():
            expected = originals[m](torch.from_numpy(given)).detach()
            np.testing.assert_allclose(found[m][0], expected, rtol=0, atol=1e-5)
    return merged


def test_four_fine_tunes_hold_their_backbone_once_and_run_it_once():
    merged = merge([tune(seed) for seed in range(4)])
    assert merged.bytes_held < 0.3 * merged.bytes_apart
    assert (merged.joint.shared_operators, merged.why_not_joined) == (4, None)
    batches = merged.examples([1, 2, 3, 4])
    with torch.profiler.profile(record_shapes=True) as profile:
        merged.run_joined(batches, merged.joint)
    rows = [event.input_shapes[0][0] for event in profile.events() if event.name == "aten::linear"]
    assert sorted(rows) == [1, 2, 3, 4, 10, 10]


class Adapted(nn.Module):
    """Tuned in the middle, under its own names, and with the items along the second axis."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(0)
        self.names = f"inner{seed}", f"outer{seed}"
        self.positions = nn.Parameter(torch.rand(9, 1, 8))
        for name in self.names:
            self.add_module(name, nn.Linear(8, 8))
        torch.manual_seed(seed)
        self.adapter = nn.Linear(8, 8) if seed else nn.Identity()

    def forward(self, x):
        inner, outer = map(self.get_submodule, self.names)
        x = inner(x.transpose(0, 1) + self.positions[:5]) + torch.ones(x.shape[0], 8)
        return outer(x + self.adapter(x).relu()).mean(0)


def test_operators_after_a_difference_are_shared_again():
    merged = merge([(Adapted(seed), (torch.rand(2, 5, 8),)) for seed in range(3)])
    shared = [s for s in merged.joint._alignment.steps if len(s.arguments) == 3]
    assert sum(step.operator is torch.ops.aten.linear.default for step in shared) == 2


@pytest.mark.parametrize(("noise", "is_shared"), [(2e-8, True), (1e-4, False)])
def test_weights_match_if_they_are_nearly_equal(noise, is_shared):
    built = [tune(1), tune(2)]
    built[1][0][2].weight.data[7, 7] += noise
    merged = merge(built)
    assert (merged.bytes_held < 0.6 * merged.bytes_apart) == is_shared


def test_near_weights_stay_apart_if_the_outputs_would_change():
    built = [(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)), (torch.rand(2, 8),)) for _ in "ab"]
    for number, (module, _) in enumerate(built):
        module[0].bias.data.zero_()
        module[0].weight.data.fill_(5e-8 * number)
        module[1].weight.data.fill_(1e4 + number)
    merged = merge(built)
    assert (merged.bytes_held, merged.joint) == (merged.bytes_apart, None)


def test_without_a_gain_only_the_weights_are_shared(monkeypatch):
    monkeypatch.setattr(merger, "LEAST_SPEEDUP", 1000)
    merged = merge([tune(1), tune(2)])
    assert (merged.joint, merged.why_not_joined) == (None, "it is no faster")
    assert merged.bytes_held < 0.6 * merged.bytes_apart


def test_models_whose_items_interact_are_not_joined():
    built = [(nn.Sequential(module, nn.Softmax(0)), x) for module, x in (tune(1), tune(2))]
    assert "depend on each other" in merge(built).why_not_joined


def test_a_buffer_that_calls_change_stays_each_models_own():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = nn.Buffer(torch.zeros(1))

        def forward(self, x):
            self.calls += 1
            return x

    built = [(nn.Sequential(module, Counting()), x) for module, x in (tune(1), tune(2))]
    merged = merge(built)
    assert built[0][0][1].calls.data_ptr() != built[1][0][1].calls.data_ptr()
    assert merged.bytes_held < 0.6 * merged.bytes_apart


def test_kin_are_found_by_their_weights():
    models = dict(zip("axb", as_models([tune(1), stranger(), tune(2)]), strict=True))
    sketches = {name: weights.sketch(model) for name, model in models.items()}
    assert weights.kin(sketches) == {"a": "a", "x": "x", "b": "a"}


def _clamps_a_view(x):
    x[:, :1].clamp_(max=1e6)
    return x


def _fills_zeros(x):
    return torch.zeros(x.shape).masked_fill_(x > 1e6, 1) - torch.zeros(x.shape)


@pytest.mark.parametrize(
    "function", [_clamps_a_view, _fills_zeros, lambda x: (x + 1).add_(x).relu_()]
)
def test_a_write_in_place_is_joined_only_if_nothing_else_can_see_it(function):
    class Last(nn.Module):
        def forward(self, x):
            return function(x)

    merged = merge([(nn.Sequential(module, Last()), x) for module, x in (tune(1), tune(2))])
    if function.__name__ == "<lambda>":
        assert merged.joint
    else:
        assert "also used elsewhere" in merged.why_not_joined


def test_models_in_one_process_do_not_share_their_own_modules(tmp_path):
    code = "import torch, own_config\ndef build(): return own_config.NET, torch.ones(1, 1)"
    models = []
    for width in 1, 2:
        (folder := tmp_path / str(width)).mkdir()
        (folder / "own_config.py").write_text(f"import torch\nNET = torch.nn.Linear(1, {width})")
        (folder / "own_net.py").write_text(code)
        models += [load(Order(f"{folder}/own_net.py:build")) for _ in "ab"]
    assert [model.module.out_features for model in models] == [1, 1, 2, 2]
    assert models[0].module is not models[1].module


def test_only_weights_that_are_equal_throughout_count_as_saved():
    first, second = as_models([tune(1), tune(2)])
    backbone = sum(tensor.nbytes for tensor in first.module[:4].parameters())
    assert weights.common_bytes(map(weights.checksums, (first, second))) == backbone
    (changed := second.module[2].weight).data[7, 7] += 1
    assert (
        weights.common_bytes(map(weights.checksums, (first, second))) == backbone - changed.nbytes
    )

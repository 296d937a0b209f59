import sys

import numpy as np
import pytest
import torch

from mlsched.errors import BadInput
from mlsched.serving import models
from mlsched.serving.catalogue import BUILT_IN
from mlsched.serving.engine import by_length
from mlsched.serving.engine.model import Model
from mlsched.serving.engine.order import Order
from mlsched.serving.engine.runner import Runner
from mlsched.serving.engine.sources import load


def runner(function, *example):
    return Runner(Model(function, example, {}))


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    list(zip(BUILT_IN, (4.1, 4.1, 2.6, 0.09, 3.5, 3.9, 5.9, 3.9), strict=True)),
)
def test_a_built_in_model_has_the_papers_tables_and_independent_items(name, gigabytes):
    module, example = models.build(name.upper(), 0.001)
    assert module.tables.weight.nbytes / 1e6 == pytest.approx(gigabytes, rel=0.05)
    made = runner(module, *(tensor[:8] for tensor in example))
    assert made.signature.splits
    assert len(np.unique(made.run(made.example)[0], axis=0)) == 8


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda x: x - x.mean(0), torch.zeros(1, 3)),
        (lambda x: x - x.max(), torch.zeros(1, 3, dtype=torch.long)),
        (lambda x: x.sum(0), torch.ones(4, 3)),
        (lambda x: x @ x.T, torch.ones(4, 3)),
    ],
)
def test_a_model_whose_items_interact_runs_whole_queries(function, example):
    made, given = runner(function, example), (10 * torch.rand(7, 3)).to(example.dtype)
    assert not made.signature.splits
    np.testing.assert_equal(made.run([given.numpy()]), [function(given).numpy()])


def test_tensors_are_named_after_parameters_and_keys():
    def function(user, items, scale):
        return {"score": items @ user[0] * scale, "parts": (items, items.bfloat16())}

    signature = runner(function, torch.ones(1, 2), torch.ones(5, 2), 3.0).signature
    assert [(t.name, t.shape) for t in signature.inputs] == [("user", (1, -1)), ("items", (-1, -1))]
    assert [t.name for t in signature.outputs] == ["score", "parts_0", "parts_1"]
    assert {t.datatype for t in signature.outputs} == {"FP32"}


def test_an_export_of_one_fixed_size_takes_any(tmp_path):
    module, given = torch.nn.Linear(3, 2).requires_grad_(False), torch.randn(11, 3)
    torch.export.save(torch.export.export(module, (given[:4],)), path := tmp_path / "model.pt2")
    made = Runner(load(Order(str(path))))
    for size in (1, 11):
        np.testing.assert_allclose(
            made.run([given[:size].numpy()])[0], module(given[:size]), atol=1e-6
        )


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("wdn", "did you mean wnd"),
        ("model.py", "as in model.py:build"),
        ("gone.pt2", "there is no file"),
        ("weights.pt", "not a file from torch.export.save"),
        ("model.py:biuld", "did you mean build"),
        ("model.py:build", r"must return \(module, example_inputs\)"),
        ("model.py:broken", "raised ZeroDivisionError"),
    ],
)
def test_a_model_that_cannot_be_loaded_says_why(tmp_path, monkeypatch, given, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr("sys.argv", [])
    (tmp_path / "weights.pt").write_text("weights")
    (tmp_path / "model.py").write_text("def build(): return 1\ndef broken(): return 1 / 0")
    with pytest.raises(BadInput, match=cause):
        load(Order(given))


def test_a_length_may_vary_wherever_the_model_takes_another():
    table, top = torch.nn.Embedding(9, 4), torch.nn.Linear(3, 2)

    def model(ids, mask, features):
        each = table(ids) * mask[..., None]
        return {"each": each, "pooled": each.sum(1), "score": top(features)}

    ids = torch.ones(2, 9, dtype=torch.long)
    made = runner(model, ids, ids, torch.rand(2, 3))
    assert [t.shape for t in made.signature.inputs] == [(-1, -1), (-1, -1), (-1, 3)]
    assert [t.shape for t in made.signature.outputs] == [(-1, -1, 4), (-1, 4), (-1, 2)]


PROCESSED = """
import torch
def build():
    def before(text):
        return torch.tensor([[len(each), each.count(" ")] for each in text]).float()
    def after(rows):
        sizes = ["long" if n > 5 else "short" for n in rows[:, 0]]
        return {"size": sizes, "spaces": rows[:, 1].tolist()}
    return torch.nn.Identity(), ["an example"], before, after
"""


def test_a_function_may_give_processing_that_takes_and_gives_text(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr("sys.argv", [])
    (path := tmp_path / "processed.py").write_text(PROCESSED)
    made = Runner(load(Order(f"{path}:build")))
    tensors = (*made.signature.inputs, *made.signature.outputs)
    assert [(t.name, t.datatype, t.shape) for t in tensors] == [
        ("text", "BYTES", (-1,)),
        ("size", "BYTES", (-1,)),
        ("spaces", "FP64", (-1,)),
    ]
    sizes, spaces = made.run([np.array(["ééééé".encode(), b"a b c d"], object)])
    assert (sizes.tolist(), spaces.tolist()) == ([b"short", b"long"], [0, 3])


def test_a_model_that_padding_disturbs_never_joins_texts():
    def mean_with_padding(text):
        return torch.tensor([len(each) / max(map(len, text)) for each in text])

    assert not runner(mean_with_padding, ["an example"]).signature.splits


@pytest.mark.parametrize("side", ["right", "left"])
def test_texts_run_in_groups_of_similar_length_and_come_back_in_order(side):
    lengths, shapes = torch.tensor([5, 200, 6, 190, 4, 60]), []
    mask = (torch.arange(200) < lengths[:, None]).long()

    def count(features):
        shapes.append(tuple(features["attention_mask"].shape))
        return features["attention_mask"].sum(1)

    padded = {"attention_mask": mask if side == "right" else mask.flip(1), "modality": "text"}
    assert by_length.run(count, padded, "cpu").tolist() == lengths.tolist()
    assert shapes == [(2, 200), (1, 60), (3, 6)]

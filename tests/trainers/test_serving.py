"""Real models of the Hugging Face Hub, against their own libraries, through unmodified clients."""

import base64
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from mlsched.errors import BadInput
from mlsched.serving.endpoint import Endpoint
from mlsched.serving.tuning.live import LiveService
from tests.serving import oip
from tests.trainers.trainings import PYTHON

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
IMAGE_CLASSIFIER = "microsoft/resnet-18"
#: The last is longer than any of the models reads.
TEXTS = ["A fine film.", "", "Dull, long and badly acted. " * 12, "Ça va 😀", "So good! " * 300]


def folder_of(name):
    from huggingface_hub import snapshot_download

    patterns = ["config*.json", "modules.json", "*_config.json", "1_*/*", "tok*.json", "vocab.txt"]
    try:
        return snapshot_download(name, allow_patterns=[*patterns, "model.safetensors"])
    except OSError:
        pytest.skip(f"the hub does not give {name}")


def runner(model, **allowed):
    from mlsched.serving.engine.order import Order
    from mlsched.serving.engine.runner import Runner
    from mlsched.serving.engine.sources import load

    return Runner(load(Order(f"hf:{model}", **allowed)))


def strings(values):
    return np.array([v.encode() if isinstance(v, str) else v for v in values], object)


def test_an_embedder_answers_openais_client_and_nvidias(one_core):
    import openai
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(folder_of(EMBEDDER)).encode(TEXTS)
    served = one_core.json("serve", f"hf:{EMBEDDER}", "--batch-size=64")
    client = openai.OpenAI(base_url=f"{served['url']}/v1", api_key="none", max_retries=0)
    (name,) = (model.id for model in client.models.list())
    assert name == "all-MiniLM-L6-v2"
    tried = LiveService(Endpoint(served["url"], name)).status.contenders
    assert {each.backend for each in tried if each.seconds} == {"eager", "onnx"}
    for options in {}, {"encoding_format": "float"}:
        answer = client.embeddings.create(model=EMBEDDER, input=TEXTS, **options)
        np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-5)
    assert client.embeddings.create(model=name, input=TEXTS[-1]).usage.total_tokens == 256
    for given, cause in (
        ([[1, 2]], "token ids"),
        ("a " * 200_000, "limit"),
        (["a b c"] * 30_000, "tokens"),
    ):
        with pytest.raises(openai.APIStatusError, match=cause):
            client.embeddings.create(model=name, input=given)
    with oip.client(served["url"]) as triton:
        for is_binary in True, False:
            (found,) = oip.infer(triton, name, [strings(TEXTS)], is_binary)
            np.testing.assert_allclose(found, expected, atol=1e-5)
        with pytest.raises(InferenceServerException, match="UTF-8"):
            oip.infer(triton, name, [strings([b"\xff"])])
    loaded = one_core.json("load", name, "--rate=10", "--duration=1", "--sizes=100")
    assert loaded["answered"] == 10


def test_classifiers_and_a_reranker_agree_with_their_own_libraries():
    from sentence_transformers import CrossEncoder
    from transformers import pipeline

    def assert_labelled(made, given, expected):
        labels, scores = made.run([strings(given)])
        assert made.signature.splits
        assert [label.decode() for label in labels] == [each["label"] for each in expected]
        np.testing.assert_allclose(scores, [each["score"] for each in expected], atol=1e-4)

    own = pipeline("text-classification", folder := folder_of(CLASSIFIER))
    assert_labelled(runner(folder), TEXTS, own(TEXTS, truncation=True))

    images = [Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50), Image.new("RGBA", (9, 40))]
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.save(file, "PNG")
    own = pipeline("image-classification", folder := folder_of(IMAGE_CLASSIFIER))
    given = [files[0].getvalue(), base64.b64encode(files[1].getvalue())]
    assert_labelled(made := runner(folder), given, [each[0] for each in own(images)])
    with pytest.raises(ValueError, match="none of JPEG"):
        made.run([strings([b"\xffno image"])])

    query, texts = "How was the film?", [text for text in TEXTS if text]
    expected = CrossEncoder(folder := folder_of(RERANKER)).predict([(query, t) for t in texts])
    (scores,) = runner(folder).run([strings([query] * len(texts)), strings(texts)])
    np.testing.assert_allclose(scores, expected, atol=1e-3)


def test_code_and_pickles_stay_off_unless_asked_for(tmp_path):
    import safetensors.torch
    import torch

    shutil.copytree(folder_of(RERANKER), folder := tmp_path / "model")
    weights = folder / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), folder / "pytorch_model.bin")
    weights.unlink()
    with pytest.raises(BadInput, match="--allow-pickle"):
        runner(folder)
    assert runner(folder, allows_pickles=True).signature.splits
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}'
    )
    with pytest.raises(BadInput, match="--trust-remote-code"):
        runner(folder, allows_pickles=True)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(BadInput, match="would be random"):
        runner(folder_of(EMBEDDER), task="classify")
    with pytest.raises(BadInput, match="no folder"):
        runner(tmp_path / "nothing")


OWN = """
import sys, torch
def build():
    import lightgbm
    before, after = lambda text: torch.ones(len(text)), lambda x: [sys.prefix] * len(x)
    return torch.nn.Identity(), ["a"], before, after
"""


def test_a_function_is_served_from_the_submitters_own_environment(one_core, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    activated = {"PATH": f"{Path(PYTHON).parent}:{os.environ['PATH']}"}
    url = one_core.run("serve", f"{tmp_path}/own.py:build", env=activated).stdout.strip()
    with oip.client(url) as client:
        (prefixes,) = oip.infer(client, "own", [strings(["b"])])
    assert prefixes.tolist() == [os.fsencode(Path(PYTHON).parents[1])]

"""The work that every peer does: a batch of request bodies in, as many response bodies out.

The environment says which model, on which backend. Only this file differs between models.
"""

import io
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

Work = Callable[[list[bytes]], list[bytes]]
#: The shapes of one item of DLRM-RMC1, and the scale of its tables.
DENSE, SPARSE, SCALE = (128,), (8, 80), 0.1
PORT, WORKERS, BATCH = (int(os.environ.get(f"PEER_{n}", 1)) for n in ("PORT", "WORKERS", "BATCH"))
#: How long a peer waits to fill a batch.
WAIT_MS = 2


def torch_network(model: str, folder: str) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    kinds = {
        "minilm": transformers.AutoModel,
        "distilbert": transformers.AutoModelForSequenceClassification,
        "resnet-18": transformers.AutoModelForImageClassification,
    }
    return kinds[model].from_pretrained(folder).eval()


def _network(model: str, folder: str, graph: str) -> Callable[[dict[str, Any]], Any]:
    if graph:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        fusions = ["SkipLayerNormFusion"]  # as in mlsched
        session = onnxruntime.InferenceSession(graph, options, disabled_optimizers=fusions)
        return lambda inputs: session.run(None, inputs)[0]
    import torch

    network = torch_network(model, folder)

    @torch.inference_mode()
    def run(inputs: dict[str, Any]) -> Any:
        return network(**{name: torch.from_numpy(a) for name, a in inputs.items()})[0].numpy()

    return run


def _likeliest(logits: Any) -> list[bytes]:
    scores = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    return [np.array(each, "f4").tobytes() for each in zip(logits.argmax(1), scores, strict=True)]


def _texts(model: str, folder: str, graph: str) -> Work:
    from transformers import AutoTokenizer

    network = _network(model, folder, graph)
    tokenizer = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)

    def run(bodies: list[bytes]) -> list[bytes]:
        encoded = tokenizer.encode_batch_fast([body.decode() for body in bodies])
        mask = np.array([each.attention_mask for each in encoded])
        found = network({"input_ids": np.array([e.ids for e in encoded]), "attention_mask": mask})
        if model == "distilbert":
            return _likeliest(found)
        sums = (found * mask[:, :, None].astype("f4")).sum(1)
        return [each.tobytes() for each in sums / np.linalg.norm(sums, axis=1, keepdims=True)]

    return run


def _images(model: str, folder: str, graph: str) -> Work:
    from PIL import Image
    from transformers import AutoImageProcessor

    network, processor = _network(model, folder, graph), AutoImageProcessor.from_pretrained(folder)

    def run(bodies: list[bytes]) -> list[bytes]:
        images = [Image.open(io.BytesIO(body)).convert("RGB") for body in bodies]
        return _likeliest(network(dict(processor(images, return_tensors="np"))))

    return run


def _recommender(model: str) -> Work:
    import torch

    from mlsched.serving.models import build

    network = build(model, SCALE)[0]
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")

    @torch.inference_mode()
    def score(body: bytes) -> bytes:
        items = len(body) // (4 * (np.prod(DENSE) + np.prod(SPARSE)))
        dense = np.frombuffer(body, "f4", items * np.prod(DENSE)).reshape(items, *DENSE)
        sparse = np.frombuffer(body, "i4", offset=dense.nbytes).reshape(items, *SPARSE)
        return bytes(network(torch.from_numpy(dense), torch.from_numpy(sparse)).numpy().tobytes())

    return lambda bodies: list(map(score, bodies))


def make(model: str, folder: str, graph: str) -> Work:
    """`graph` is an ONNX file, or empty for eager torch."""
    if model.startswith("dlrm"):
        return _recommender(model)
    return (_images if model == "resnet-18" else _texts)(model, folder, graph)


def load() -> Work:
    return make(*(os.environ[f"PEER_{name}"] for name in ("MODEL", "FOLDER", "GRAPH")))

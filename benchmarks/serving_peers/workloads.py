"""The four models, with their targets and their queries."""

import io
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import work
from huggingface_hub import snapshot_download
from PIL import Image

from mlsched.serving.signature import BYTES, Array
from mlsched.serving.tuning.sizes import RECOMMENDATION, parse_sizes

QUERIES = 200
_WORDS = """the a of and to in that it was is film story with for but not this very good long slow
    actors script ending music scenes funny dull moving never always better than its characters
    director makes feels rather quite beautifully predictable unforgettable cinematography"""


class Workload(NamedTuple):
    name: str
    #: Its name on the hub, if it is there.
    hub: str
    slo_seconds: float

    @property
    def folder(self) -> str:
        files = ["*.json", "vocab.txt", "model.safetensors"]
        return self.hub and str(snapshot_download(self.hub, allow_patterns=files))

    @property
    def source(self) -> list[str]:
        return [f"hf:{self.folder}"] if self.hub else [self.name, f"--scale={work.SCALE}"]


WORKLOADS = (
    Workload("minilm", "sentence-transformers/all-MiniLM-L6-v2", 0.1),
    Workload("distilbert", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 0.25),
    Workload("resnet-18", "microsoft/resnet-18", 0.3),
    Workload("dlrm-rmc1", "", 0.1),
)


def _sentence(random: np.random.Generator) -> bytes:
    """With a median of 16 words, and 1 in 20 above 43."""
    return " ".join(random.choice(_WORDS.split(), 1 + int(random.lognormal(2.75, 0.6)))).encode()


def _photograph(random: np.random.Generator) -> bytes:
    """A JPEG of 500 x 375, as is usual in ImageNet."""
    coarse = Image.fromarray(random.integers(256, size=(60, 80, 3), dtype=np.uint8))
    coarse.resize((500, 375), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@cache
def queries(workload: Workload) -> list[list[Array]]:
    random = np.random.default_rng(0)
    if workload.hub:
        make = _photograph if workload.name == "resnet-18" else _sentence
        return [[np.array([make(random)], BYTES)] for _ in range(QUERIES)]
    return [
        [
            random.standard_normal((items, *work.DENSE), np.float32),
            random.integers(2**31 - 1, size=(items, *work.SPARSE), dtype=np.int32),
        ]
        for items in random.choice(parse_sizes(RECOMMENDATION, 1024), QUERIES)
    ]


def bodies(workload: Workload) -> list[bytes]:
    """The queries as peers get them: nothing but their bytes."""
    return [
        b"".join(each[0] if each.dtype == BYTES else each.tobytes() for each in query)
        for query in queries(workload)
    ]


class _FirstOutput(torch.nn.Module):
    def __init__(self, network: Any, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.network(**dict(zip(self.names, inputs, strict=True)))[0]


def export(workload: Workload, folder: Path) -> str:
    """An ONNX file for the peers, from the older exporter, whose graphs are a little faster."""
    example = {"pixel_values": torch.rand(2, 3, 224, 224)}
    if workload.name != "resnet-18":
        mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
        example = {"input_ids": 100 * mask, "attention_mask": mask}
    axes = {n: {0: "items"} | ({1: "tokens"} if t.dim() == 2 else {}) for n, t in example.items()}
    network = _FirstOutput(work.torch_network(workload.name, workload.folder), list(example))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            tuple(example.values()),
            path := str(folder / f"{workload.name}.onnx"),
            input_names=list(example),
            dynamic_axes=axes,
            dynamo=False,
        )
    return path


if __name__ == "__main__":
    print(*(workload.folder for workload in WORKLOADS), sep="\n")

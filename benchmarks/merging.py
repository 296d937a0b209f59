"""Four fine-tunes of one backbone, each with its own head: merged against apart, on one core."""

import copy
import statistics
import time
from collections.abc import Callable

import architectures
import numpy as np
import torch

from mlsched.serving.engine.model import Model
from mlsched.serving.merging.merger import Merged

BACKBONES = architectures.resnet18, architectures.bert_mini, architectures.vit_tiny
BATCHES, ROUNDS = (1, 4, 16), 15


def fine_tunes(build: Callable[[], architectures.Built]) -> list[Model]:
    backbone, example = build()
    assert isinstance(backbone, torch.nn.Sequential)
    tunes = [copy.deepcopy(backbone) for _ in range(4)]
    for classes, tune in enumerate(tunes, start=2):
        tune[-1] = torch.nn.Linear(tune[-1].in_features, classes)  # type: ignore[arg-type]
    return [Model(tune.eval(), example, {}) for tune in tunes]


def seconds(run: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - began


def measure(build: Callable[[], architectures.Built], batch: int) -> str:
    models = fine_tunes(build)
    apart = [Merged([copy.deepcopy(model)], [batch]) for model in models]  # with their own weights
    merged = Merged(models, [batch] * 4)
    batches = merged.examples([batch] * 4)

    def run_apart() -> list[list[np.ndarray]]:
        return [one.runners[0].run(batches[model]) for model, one in enumerate(apart)]

    def run_merged() -> list[list[np.ndarray]]:
        found = (
            merged.run_joined(batches, merged.joint) if merged.joint else merged.run_apart(batches)
        )
        return [list(found[model]) for model in range(4)]

    pairs = zip(run_apart(), run_merged(), strict=True)
    difference = max(np.abs(one[0] - other[0]).max() for one, other in pairs)
    timings = [(seconds(run_apart), seconds(run_merged)) for _ in range(ROUNDS)]
    before, after = (4 * batch / statistics.median(each) for each in zip(*timings, strict=True))
    return (
        f"weights {merged.bytes_apart / 2**20:.0f} to {merged.bytes_held / 2**20:.0f} MiB "
        f"({merged.bytes_held / merged.bytes_apart - 1:+.0%}); outputs within {difference:.0e}; "
        f"{before:.0f} to {after:.0f} items a second ({after / before:.2f}x); "
        + (f"not joined: {merged.why_not_joined}" if merged.why_not_joined else "joined")
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for build in BACKBONES:
        for batch in BATCHES:
            print(f"{build.__name__}, batches of {batch}: {measure(build, batch)}", flush=True)

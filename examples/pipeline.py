"""A model in two stages, each in a task of its own: `mlsched submit pipeline.toml`."""

import argparse
import os

import torch
import torch.distributed as dist
from digits import load
from torch import nn

import mlsched

BATCH, MICRO_BATCHES, WIDTH = 64, 4, 128


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    dist.init_process_group("gloo")
    images, labels, _, _ = load(torch.device("cpu"))
    torch.manual_seed(0)
    is_front = os.environ["MLSCHED_TASK"] == "front"
    stage: nn.Module = nn.Linear(WIDTH, 10)
    if is_front:
        stage = nn.Sequential(nn.Flatten(), nn.Linear(64, WIDTH), nn.ReLU())
    optimizer = torch.optim.Adam(stage.parameters(), lr=5e-3)
    draws = torch.Generator().manual_seed(0)  # both stages draw the same samples

    for step in range(1, steps + 1):
        parts = torch.randint(len(labels), (BATCH,), generator=draws).chunk(MICRO_BATCHES)
        optimizer.zero_grad()
        if is_front:
            # The back stage works on one part while this one computes the next.
            outputs = []
            for part in parts:
                outputs.append(stage(images[part]))
                dist.send(outputs[-1].detach(), 1)
            for output in outputs:
                dist.recv(gradient := torch.empty_like(output), 1)
                output.backward(gradient)
        else:
            gradients, total = [], 0.0
            for part in parts:
                dist.recv(hidden := torch.empty(len(part), WIDTH), 0)
                loss = nn.functional.cross_entropy(stage(hidden.requires_grad_()), labels[part])
                (loss / MICRO_BATCHES).backward()  # type: ignore[no-untyped-call]
                gradients.append(hidden.grad)
                total += loss.item() / MICRO_BATCHES
            for each in gradients:
                assert each is not None
                dist.send(each, 0)
            mlsched.report(step=step, loss=total)
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

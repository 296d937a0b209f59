"""Synchronous training with parameter servers, each of which holds a slice of the weights.

mlsched submit --workers 2 --servers 1 -- python parameter_server.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from digits import load
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import mlsched

BATCH, RATE = 64, 0.3


def serve(weights: Tensor, workers: int, steps: int) -> None:
    gradient = torch.empty_like(weights)
    for _ in range(steps):
        for worker in range(workers):
            dist.send(weights, worker)
        for worker in range(workers):
            dist.recv(gradient, worker)
            weights -= RATE * gradient / workers


def work(model: nn.Module, rank: int, workers: int, servers: int, steps: int) -> None:
    images, labels, _, _ = load(torch.device("cpu"))
    weights = parameters_to_vector(model.parameters()).detach()
    draws = torch.Generator().manual_seed(rank)
    for step in range(1, steps + 1):
        for server, part in enumerate(weights.tensor_split(servers)):
            dist.recv(part, workers + server)
        vector_to_parameters(weights, model.parameters())
        batch = torch.randint(len(labels), (max(1, BATCH // workers),), generator=draws)
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        gradient = parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))
        for server, part in enumerate(gradient.tensor_split(servers)):
            dist.send(part, workers + server)
        mlsched.report(step=step, loss=loss)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    workers, servers = int(os.environ["MLSCHED_WORKERS"]), int(os.environ["MLSCHED_SERVERS"])
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    if os.environ["MLSCHED_ROLE"] == "server":
        slices = parameters_to_vector(model.parameters()).detach().tensor_split(servers)
        serve(slices[dist.get_rank() - workers].clone(), workers, steps)
    else:
        work(model, dist.get_rank(), workers, servers, steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

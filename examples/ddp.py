"""Data-parallel training that the scheduler may resize, preempt and move.

mlsched submit --workers 1:4 --preemptible --steps 2300 -- python ddp.py
"""

import argparse
from pathlib import Path

import torch
from digits import load
from torch import nn

from mlsched.torch import Loop


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--out", type=Path, help="where to write the final weights")
    options = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images, labels, held_images, held_labels = load(device)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(
        device
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    loop = Loop(model, optimizer, samples=len(labels), batch_size=64, epochs=options.epochs)
    for indices in loop:
        loop.backward(nn.functional.cross_entropy(loop.model(images[indices]), labels[indices]))

    if loop.rank == 0:
        print(f"val_acc {(model(held_images).argmax(1) == held_labels).float().mean():.4f}")
        if options.out:
            torch.save(model.state_dict(), options.out)


if __name__ == "__main__":
    main()

"""A linear support vector machine: one layer, the multi-class hinge loss and weight decay."""

from digits import train
from torch import nn


def build() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


if __name__ == "__main__":
    train(build, epochs=100, lr=1e-2, weight_decay=0.1, criterion=nn.functional.multi_margin_loss)

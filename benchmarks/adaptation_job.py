"""A convolutional network on scikit-learn's digits, shifted about to make more of them."""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

from mlsched.torch import Loop

HELD = 500

seed, batch, epochs = map(int, sys.argv[1:])
pixels, digits = load_digits(return_X_y=True)
torch.manual_seed(0)
order = torch.randperm(len(digits))
images = nn.functional.pad(torch.tensor(pixels / 16).float().view(-1, 1, 8, 8)[order], (1, 1, 1, 1))
labels = torch.tensor(digits)[order]
shifts = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1)]
x = torch.cat([images[HELD:].roll(shift, (2, 3)) for shift in shifts])
y = labels[HELD:].repeat(len(shifts))

torch.manual_seed(seed)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(288, 64), nn.ReLU(), nn.Linear(64, 10)),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
steps = epochs * -(-len(y) // batch)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
loop = Loop(
    model, optimizer, samples=len(y), batch_size=batch, epochs=epochs, seed=seed, scheduler=schedule
)
for indices in loop:
    loop.backward(nn.functional.cross_entropy(loop.model(x[indices]), y[indices]))
if loop.rank == 0:
    print(f"correct {(model(images[:HELD]).argmax(1) == labels[:HELD]).sum().item() / HELD}")

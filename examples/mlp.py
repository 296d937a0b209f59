"""A multilayer perceptron, as a script that has never heard of mlsched.

Its loss is picked up from what it prints. It saves after every epoch, so it can be stopped early
or preempted at any moment:

    mlsched submit --stop converged -- sh -c 'python mlp.py --out "$MLSCHED_CHECKPOINT_DIR"'
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="folder for the checkpoint (default: keep none)")
    options = parser.parse_args()

    pixels, digits = load_digits(return_X_y=True)
    parts = train_test_split((pixels / 16).astype("float32"), digits, test_size=0.2, random_state=0)
    x_train, x_val, y_train, y_val = map(torch.as_tensor, parts)
    batches = DataLoader(TensorDataset(x_train, y_train), options.batch_size, shuffle=True)
    torch.manual_seed(options.seed)
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=options.lr)
    criterion = nn.CrossEntropyLoss()

    first = 1
    if options.out and (options.out / "mlp.pt").exists():
        last, weights, moments = torch.load(options.out / "mlp.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        first = last + 1

    for epoch in range(first, options.epochs + 1):
        losses = []
        for x, y in batches:
            optimizer.zero_grad()
            loss = criterion(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        with torch.no_grad():
            scores = model(x_val)
        print(
            f"Epoch [{epoch}/{options.epochs}], Loss: {sum(losses) / len(losses):.4f}, "
            f"Val Loss: {criterion(scores, y_val):.4f}, "
            f"Val Acc: {(scores.argmax(1) == y_val).float().mean():.4f}"
        )
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
            torch.save((epoch, model.state_dict(), optimizer.state_dict()), options.out / "mlp.new")
            (options.out / "mlp.new").replace(options.out / "mlp.pt")


if __name__ == "__main__":
    main()

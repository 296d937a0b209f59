"""What the examples share: scikit-learn's handwritten digits, and one resumable training loop."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import mlsched

Loss = Callable[[Tensor, Tensor], Tensor]
VALIDATION_IMAGES = 360


def load(device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training images and labels, then validation images and labels. An image is 1 x 8 x 8."""
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    images = (torch.tensor(pixels, dtype=torch.float32) / 16).view(-1, 1, 8, 8)[order].to(device)
    labels = torch.tensor(digits)[order].to(device)
    held = VALIDATION_IMAGES
    return images[held:], labels[held:], images[:held], labels[:held]


def train(
    build: Callable[[], nn.Module],
    *,
    epochs: int,
    lr: float,
    batch_size: int = 32,
    weight_decay: float = 0.0,
    criterion: Loss = nn.functional.cross_entropy,
) -> None:
    """Train with the given defaults, which the command line may override."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--lr", type=float, default=lr)
    parser.add_argument("--batch-size", type=int, default=batch_size)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images, labels, held_images, held_labels = load(device)
    torch.manual_seed(options.seed)
    model = build().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, weight_decay=weight_decay)

    folder = os.environ.get("MLSCHED_CHECKPOINT_DIR")
    checkpoint = Path(folder, "latest.pt") if folder else None
    done = 0
    if checkpoint and checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epoch"]
        print(f"resuming after {done} epochs")

    for epoch in range(done + 1, options.epochs + 1):
        # Seeded by the epoch, so that a resumed run sees the batches that it would have seen.
        torch.manual_seed(options.seed * 100_003 + epoch)
        model.train()
        total = 0.0
        for batch in torch.randperm(len(labels)).split(options.batch_size):  # type: ignore[no-untyped-call]
            loss = criterion(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            total += loss.item() * len(batch)

        model.eval()
        with torch.no_grad():
            scores = model(held_images)
        results = {
            "loss": total / len(labels),
            "val_loss": criterion(scores, held_labels).item(),
            "val_acc": (scores.argmax(1) == held_labels).float().mean().item(),
        }
        mlsched.report(step=epoch, **results)
        print(f"epoch {epoch}", *(f"{name} {value:.4f}" for name, value in results.items()))

        stop = mlsched.should_stop()
        if checkpoint and (stop or epoch % 10 == 0 or epoch == options.epochs):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "epoch": epoch}, checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)  # never half written
        if stop:
            return

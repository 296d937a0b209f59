"""The job of trainers.py. It takes turns with and without the hook, so that drift cancels."""

import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

TRAINER, (WIDTH, STEPS, PAIRS) = sys.argv[1], map(int, sys.argv[2:])
BATCH = 128
#: Through what each trainer calls its callbacks: a module, a class, and a pattern for names.
DISPATCH = {
    "lightning": ("lightning.pytorch.trainer.call", "", "_call_(callback_hooks|setup_hook)"),
    "transformers": ("transformers.trainer_callback", "CallbackHandler", "call_event"),
    "keras": ("keras.callbacks", "CallbackList", "on_(train|epoch)"),
}
#: What to time, and what gives the weights afterwards.
Prepared = tuple[Callable[[], object], Callable[[], list[Any]]]


def network() -> torch.nn.Module:
    hidden = (torch.nn.Linear(8, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, WIDTH))
    return torch.nn.Sequential(*hidden, torch.nn.Dropout(0.1), torch.nn.Linear(WIDTH, 8))


def weights(net: torch.nn.Module) -> list[Any]:
    return [each.detach().numpy() for each in net.parameters()]


def lightning(x: torch.Tensor, is_hooked: bool) -> Prepared:
    pl, net = import_module("lightning"), network()

    class Model(pl.LightningModule):  # type: ignore[name-defined, misc]
        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            self.log("train_loss", loss := (net(batch) - batch).square().mean())
            return loss  # type: ignore[no-any-return]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(net.parameters())

    os.environ["MLSCHED_HOOKS"] = "on" if is_hooked else "off"
    trainer = pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    loader: Any = torch.utils.data.DataLoader(x, BATCH, shuffle=True)  # type: ignore[arg-type]
    return lambda: trainer.fit(Model(), loader), lambda: weights(net)


def transformers(x: torch.Tensor, is_hooked: bool) -> Prepared:
    library = import_module("transformers")

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = network()

        def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": (self.net(x) - x).square().mean()}

    args = library.TrainingArguments(
        num_train_epochs=1, per_device_train_batch_size=BATCH, logging_steps=10, save_strategy="no"
    )
    trainer = library.Trainer(model := Model(), args, train_dataset=[{"x": row} for row in x])
    train = library.Trainer.train if is_hooked else library.Trainer.train.__wrapped__
    return lambda: train(trainer), lambda: weights(model)


def keras(x: torch.Tensor, is_hooked: bool) -> Prepared:
    (library := import_module("keras")).utils.set_random_seed(0)
    dense, dropout = library.layers.Dense, library.layers.Dropout
    model = library.Sequential([dense(WIDTH, "relu"), dense(WIDTH), dropout(0.1), dense(8)])
    model.compile("adam", "mse")
    fit = library.Model.fit if is_hooked else library.Model.fit.__wrapped__
    return lambda: fit(model, x.numpy(), x.numpy(), BATCH), model.get_weights


def time_callbacks() -> list[float]:
    """Returns a list that gets the CPU time of each call from the trainer to its callbacks."""
    os.environ["KERAS_BACKEND"] = "torch"
    module, kind, names = DISPATCH[TRAINER]
    owner: Any = getattr(import_module(module), kind) if kind else import_module(module)
    lengths = []

    def timed(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            began, result = time.thread_time(), original(*args, **kwargs)
            lengths.append(time.thread_time() - began)
            return result

        return call

    for name in filter(re.compile(names).match, list(vars(owner))):
        setattr(owner, name, timed(getattr(owner, name)))
    return lengths


def supervisor_seconds() -> float:
    return int(Path(f"/proc/{os.getppid()}/schedstat").read_text().split()[0]) / 1e9


def run(is_hooked: bool) -> dict[str, object]:
    torch.manual_seed(0)
    train, trained = globals()[TRAINER](torch.randn(BATCH * STEPS, 8), is_hooked)
    CALLS.clear()
    began, before = time.perf_counter(), supervisor_seconds()
    train()
    return {
        "seconds": time.perf_counter() - began,
        "callbacks": sum(CALLS),
        "supervisor": supervisor_seconds() - before,
        "weights": hashlib.sha256(b"".join(each.tobytes() for each in trained())).hexdigest(),
    }


def pair(number: int) -> list[dict[str, object]]:
    return [run(True), run(False)] if number % 2 else [run(False), run(True)][::-1]


if __name__ == "__main__":
    CALLS = time_callbacks()
    pair(0)  # warms up
    Path("runs.json").write_text(json.dumps([pair(number) for number in range(PAIRS)]))

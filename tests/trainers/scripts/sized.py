"""A script for one device, of either framework, whose result owes nothing to chance."""

import os

import torch
from record import options, publish, stepped
from torch import nn

VARIANT = options.variant.split(",")
torch.manual_seed(0)
#: The last batch of an epoch is short and odd, unless steps accumulate.
x = torch.randn(40 if "accumulates" in VARIANT else 39, 4)
y = x.sum(1, keepdim=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        middle = nn.BatchNorm1d(8) if "normalises" in VARIANT else nn.Tanh()
        self.layers = nn.Sequential(nn.Linear(4, 8), middle, nn.Linear(8, 1))

    def forward(self, x, labels):
        reduction = "sum" if "sums" in VARIANT else "mean"
        return {"loss": nn.functional.mse_loss(self.layers(x), labels, reduction=reduction)}


def with_lightning(net):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            seen.append(len(batch[0]))
            self.log("train_loss", loss := self.net(*batch)["loss"])
            return loss

        def on_train_batch_start(self, batch, index):
            stepped(0, self.global_step + 1, self.global_rank)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.02, momentum=0.5)

    batch = 4 // int(os.environ.get("WORLD_SIZE", 1)) if "divides" in VARIANT else 4
    data = torch.utils.data.DataLoader(list(zip(x, y, strict=True)), batch, shuffle=True)
    pl.Trainer(max_epochs=options.epochs[0], logger=False).fit(Module(), data)


def with_transformers(net):
    import transformers

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            stepped(0, state.global_step)

    net.register_forward_hook(
        lambda _, given, named, out: seen.append(len(named["x"])), with_kwargs=True
    )
    arguments = transformers.TrainingArguments(
        "out",
        num_train_epochs=options.epochs[0],
        per_device_train_batch_size=2 if "accumulates" in VARIANT else 4,
        gradient_accumulation_steps=2 if "accumulates" in VARIANT else 1,
        learning_rate=0.02,
        logging_steps=1,
        save_strategy="no",
    )
    data = [{"x": one, "labels": other} for one, other in zip(x, y, strict=True)]
    transformers.Trainer(net, arguments, train_dataset=data, callbacks=[Watch()]).train()


seen = []
(with_lightning if "lightning" in VARIANT else with_transformers)(net := Net())
values = torch.cat([each.detach().flatten() for each in net.parameters()]).tolist()
publish(0, [], values=values, seen=seen[-10:], workers=int(os.environ.get("MLSCHED_WORKERS", 1)))

import os
from importlib import import_module

import torch
from script import options, publish, saving, stepped
from torch.utils.data import DataLoader, TensorDataset

from mlsched.lightning import Callback, resume_from

pl = import_module(options.package)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def training_step(self, batch):
        self.log("size", float(len(batch[0])))
        self.log("mean_error", loss := self.loss(batch), on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True, prog_bar=True)
        self.log("size", float(len(batch[0])), sync_dist=True)

    def optimizer_step(self, *arguments, **named):
        super().optimizer_step(*arguments, **named)
        stepped(self.global_step + 1)

    def on_save_checkpoint(self, checkpoint):
        saving(self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)]


torch.manual_seed(0)
# Lightning starts a resumed epoch's data again. With all batches alike, that changes nothing.
x = torch.randn(4, 4).repeat(20, 1)
data, model = TensorDataset(x, x.sum(1, keepdim=True)), Model()
trainer = pl.Trainer(
    accelerator="cpu",
    num_nodes=int(os.environ.get("WORLD_SIZE", 1)),
    strategy="ddp" if "WORLD_SIZE" in os.environ else "auto",
    max_epochs=options.epochs,
    min_epochs=options.epochs,
    accumulate_grad_batches=2,
    use_distributed_sampler=False,
    default_root_dir=options.folder / "own",
    enable_checkpointing=False,
    callbacks=[Callback(save_every=options.save_every)],
)

trainer.fit(model, DataLoader(data, 4), DataLoader(data, 40), ckpt_path=resume_from())
publish(trainer.global_step, model)

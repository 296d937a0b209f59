import os
from importlib import import_module

import torch
from record import learning_rate, options, publish, stepped
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, TensorDataset

pl = import_module("pytorch_lightning" if "old-name" in options.variant else "lightning.pytorch")


class Model(pl.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.losses = run, []
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1)
        )

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        self.log("train_loss", loss := self.loss(batch))
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_train_batch_start(self, batch, index):
        stepped(self.run, self.global_step + 1, self.global_rank)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), learning_rate(self.run, 0.02), momentum=0.5)
        # No epoch can meet this threshold, so each one lowers the rate.
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.999, patience=0, threshold=0.99)
        by_loss = {"scheduler": plateau, "monitor": "val_loss"}
        return [optimizer], [{"scheduler": schedulers.ExponentialLR(optimizer, 0.95)}, by_loss]


def main():
    torch.manual_seed(0)
    nodes = 2 if "two-nodes" in options.variant else 1
    devices = 2 if "two-devices" in options.variant else 1
    x = torch.randn(40 * nodes * devices, 4)
    data = TensorDataset(x, x.sum(1, keepdim=True))
    if "future" in options.variant:
        import_module("lightning").__version__ = "3.0.0"
    for run, epochs in enumerate(options.epochs):
        model, resumes = Model(run), "resumes" in options.variant
        trainer = pl.Trainer(
            max_epochs=epochs,
            num_nodes=nodes,
            devices=devices,
            strategy="ddp_spawn" if "spawn" in options.variant else "auto",
            callbacks=[pl.callbacks.ModelCheckpoint("own", save_last=True)] if resumes else [],
        )
        own = "own/last.ckpt" if resumes and os.path.exists("own/last.ckpt") else None
        trainer.fit(model, DataLoader(data, 4, shuffle=True), DataLoader(data, 40), ckpt_path=own)
        if trainer.is_global_zero:
            weights = [each.detach().numpy() for each in model.parameters()]
            score = trainer.callback_metrics["val_loss"].item()
            publish(run, weights, score=score, ranks=trainer.world_size, losses=model.losses)


if __name__ == "__main__":
    main()

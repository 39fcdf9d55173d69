"""Logs to the real W&B, which is disabled or offline: directly, and through the frameworks."""

import functools
import os

import lightning
import torch
import torchmetrics
import transformers
import wandb
from torch.utils.data import DataLoader

from distlog.testing import run_ranks

SAMPLES = [{"x": torch.ones(2), "labels": torch.ones(1)}] * 4


def directly(mode):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with wandb.init(mode=mode) as run:
        for step in range(2):
            model(torch.ones(2)).backward()
            optimizer.step()
            wandb.log({"acc": torch.tensor(0.5), "val": {"f1": 0.25}, "note": "a text"})
            run.log({"seen": step}, step=100 + step)
    wandb.teardown()


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.mean = torch.nn.Linear(2, 1), torchmetrics.MeanMetric()

    def training_step(self, batch):
        return self.layer(batch["x"]).sum()

    def validation_step(self, batch):
        self.mean(batch["labels"])
        self.log("val_mean", self.mean)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def under_lightning():
    logger = lightning.pytorch.loggers.WandbLogger()
    trainer = lightning.Trainer(max_epochs=1, logger=logger, enable_checkpointing=False)
    trainer.fit(Lit(), DataLoader(SAMPLES), DataLoader(SAMPLES))


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def under_trainer():
    options = {"logging_steps": 1, "eval_strategy": "epoch", "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, report_to=["wandb", "tensorboard"], **options
    )
    transformers.Trainer(
        Model(2, 1), arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES
    ).train()


if __name__ == "__main__":
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # they find their group made
    for mode in ("disabled", "offline"):
        run_ranks(functools.partial(directly, mode), 1, name=mode)
    run_ranks(under_lightning, 1, name="lightning")
    run_ranks(under_trainer, 1, name="trainer")

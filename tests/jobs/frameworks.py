"""One tiny regression under each framework. The argument names a function of this file.

Importing a framework takes long, so `forked` runs many jobs from one import, each under its name.
"""

import contextlib
import importlib
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

STEPS, BATCH, FAULT_AT = 20, 8, 7
ROTATING = {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 1}


def samples(count=1024):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "labels": x.sum(0, keepdim=True)} for x in inputs]


def fail_at(step, fault):
    if step == FAULT_AT and dist.is_initialized() and dist.get_rank() == 1:
        if fault == "raises":
            raise ValueError("sample 4711 has no label")
        if fault == "is-killed":
            os.kill(os.getpid(), signal.SIGKILL)


def keep(name, values):
    """What the framework itself has logged, for the test to compare."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        Path(f"{name}.json").write_text(json.dumps(values))


def lightning(fault="", package="lightning.pytorch", devices=2, is_manual=False, **options):
    pl = importlib.import_module(package)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear, self.other = nn.Linear(4, 1), nn.Linear(4, 1) if is_manual else None
            self.automatic_optimization, self.losses = not is_manual, []

        def training_step(self, batch, index):
            if is_manual:
                return self.update_both(batch)
            fail_at(self.global_step, fault)
            loss = mse_loss(self.linear(batch["x"]), batch["labels"])
            self.log("train_loss", loss)
            self.losses.append(loss.item())
            return loss

        def update_both(self, batch):
            for layer, optimizer in zip((self.linear, self.other), self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(mse_loss(layer(batch["x"]), batch["labels"]))
                optimizer.step()

        def validation_step(self, batch, index):
            loss = mse_loss(self.linear(batch["x"]), batch["labels"])
            self.log("val_loss", loss, sync_dist=True)

        def configure_optimizers(self):
            layers = filter(None, (self.linear, self.other))
            return [torch.optim.SGD(layer.parameters(), lr=0.05) for layer in layers]

    pl.seed_everything(0)
    checkpoint, model = options.pop("ckpt_path", None), Model()
    options = {"max_steps": STEPS, "enable_checkpointing": False, "logger": False, **options}
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        enable_progress_bar=False,
        **options,
    )
    loaders = [DataLoader(samples(count), batch_size=BATCH) for count in (320, 32)]
    trainer.fit(model, *loaders, ckpt_path=checkpoint)
    return trainer, model


def lightning_in_epochs():
    options = {"accumulate_grad_batches": 2, "logger": True, "log_every_n_steps": 10}
    keep("lightning", lightning(**options)[1].losses)


def lightning_that_saves_and_raises():
    from pytorch_lightning.callbacks import ModelCheckpoint

    saving = ModelCheckpoint("saved", filename="{step}", every_n_train_steps=3)
    lightning("raises", "pytorch_lightning", enable_checkpointing=True, callbacks=[saving])


def lightning_resumed():
    lightning(devices=1, max_steps=12)[0].save_checkpoint("twelve.ckpt")
    lightning(devices=1, ckpt_path="twelve.ckpt")


def trainer(fault="", resume=None, output="trained", **options):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 1)

        def forward(self, x, labels):
            fail_at(training.state.global_step, fault)
            return {"loss": mse_loss(self.linear(x), labels)}

    torch.manual_seed(0)
    options = {"max_steps": STEPS, "save_strategy": "no", "logging_steps": 5, **options}
    arguments = TrainingArguments(
        output,
        use_cpu=True,
        ddp_backend="gloo" if "RANK" in os.environ else None,
        learning_rate=0.05,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=3,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    # An epoch's last step has one batch, not three.
    training = Trainer(Model(), arguments, train_dataset=samples(304), eval_dataset=samples(32))
    training.train(resume)
    return [entry["loss"] for entry in training.state.log_history if "loss" in entry]


def trainer_with_evaluation():
    keep("trainer", trainer(eval_strategy="steps", eval_steps=10, save_strategy="epoch"))


def accelerate(fault="", models=1, unused=0):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    layers = [nn.Linear(4, 1) for _ in range(models + unused)]
    pairs = [accelerator.prepare(one, torch.optim.SGD(one.parameters(), lr=0.05)) for one in layers]
    batches = accelerator.prepare(DataLoader(samples(), batch_size=BATCH))
    for number, batch in zip(range(STEPS * 2), batches, strict=False):
        with accelerator.accumulate(*(model for model, _ in pairs)):
            fail_at(number // 2 if number % 2 else None, fault)
            for model, optimizer in pairs[:models]:
                loss = mse_loss(model(batch["x"]), batch["labels"])
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        if accelerator.sync_gradients:
            accelerator.log({"train_loss": loss.item()})


def forked():
    for package in ("lightning", "pytorch_lightning", "transformers.trainer", "accelerate"):
        importlib.import_module(package)
    from distlog.testing import run_ranks

    jobs = {
        "lightning": (2, lightning_in_epochs),
        "lightning-raises": (2, lightning_that_saves_and_raises),
        "lightning-manual": (1, lambda: lightning(devices=1, is_manual=True)),
        "lightning-resumed": (1, lightning_resumed),
        "trainer": (2, trainer_with_evaluation),
        "trainer-resumed": (2, lambda: trainer(resume="trained/checkpoint-14")),
        "trainer-raises": (2, lambda: trainer("raises", output="failed", **ROTATING)),
        "accelerate": (2, accelerate),
        "accelerate-raises": (2, lambda: accelerate("raises")),
        "accelerate-two": (2, lambda: accelerate(models=2)),
        "accelerate-unused": (2, lambda: accelerate(unused=1)),
    }
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # they find their group made
    for name, (ranks, job) in jobs.items():
        run_ranks(job, ranks, name=name, check=False)


def ray():
    import ray.train.torch

    def loop(config):
        import distlog

        restarted = Path(config["folder"], "restarted")
        fault = "" if restarted.exists() else "raises"
        for step in range(STEPS):
            distlog.step(step)  # DDP and the optimizers take seconds to import, in each worker
            fail_at(step, fault)
            dist.all_reduce(torch.ones(4))
            restarted.touch()
            ray.train.report({"train_loss": 1 / (step + 1), "split": "train"})

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        local = {"_node_ip_address": "127.0.0.1", "_temp_dir": folder, "include_dashboard": False}
        stack.enter_context(ray.init(num_cpus=2, object_store_memory=100 << 20, **local))
        failures = ray.train.FailureConfig(max_failures=1)
        ray.train.torch.TorchTrainer(
            loop,
            train_loop_config={"folder": os.getcwd()},
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig("trial", folder, failure_config=failures),
        ).fit()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

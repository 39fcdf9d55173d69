"""What torchmetrics computes and what loggers are given become series, each value once."""

import copy
import pickle

import pytest
import torch
from clusters import with_frameworks
from ddp_job import DDP, Net, batches, samples, train
from launching import JOBS, cli_json

import distlog
from distlog.testing import run_ranks

torchmetrics = pytest.importorskip("torchmetrics")
Mean, Max = torchmetrics.MeanMetric, torchmetrics.MaxMetric


def series(run):
    found = cli_json("metrics", run, "--rank=0")["series"]
    return {one["name"]: one["points"] for one in found if one["name"] not in ("loss", "lr")}


def after_each_step(log, model=None):
    train(model, batches(2), after_step=log)


def test_two_writers_are_two_series_and_a_reopened_folder_is_one():
    def job():
        from torch.utils.tensorboard import SummaryWriter

        def log(step):
            for folder, value in (("model", 0.9), ("model/eval_val/", 0.5)):
                with SummaryWriter(folder) as writer:
                    writer.add_scalar("auc", value, step)
                    writer.add_scalar(f"only_{value}", 1, step)

        after_each_step(log)

    assert series(run_ranks(job, 1).path) == {
        "auc": [[0, 0.9], [1, 0.9]],
        "eval_val/auc": [[0, 0.5], [1, 0.5]],
        **{name: [[0, 1], [1, 1]] for name in ("only_0.9", "only_0.5")},
    }


def test_compute_gives_the_value_of_all_ranks_and_a_batchs_value_is_not_mixed_in():
    def job(rank):
        def log(step):
            mean = Mean()  # a new one goes on with the series
            mean(torch.tensor(10.0 * step + rank))
            mean.compute()
            mean.compute()  # from its cache

        after_each_step(log)

    assert series(run_ranks(job, 2).path) == {"MeanMetric": [[0, 0.5], [1, 10.5]]}


def test_metrics_of_one_class_and_one_line_stay_apart():
    def job():
        first = Mean()
        tasks = [first, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]

        def log(step):
            for value, mean in enumerate(tasks):
                mean.update(value)
                mean.compute()

        after_each_step(log)

    names = ("MeanMetric", "MeanMetric_2", "MeanMetric_3")
    expected = {name: [[0, value], [1, value]] for value, name in enumerate(names)}
    assert series(run_ranks(job, 1).path) == expected


def test_one_metric_for_training_and_evaluation_gives_two_series():
    def job():
        model, mean = DDP(Net()), Mean()

        def log(step):
            for is_training in (True, False):
                if not is_training:
                    with torch.no_grad():
                        model(samples(4, 0)[0])
                mean.update(0.75 if is_training else 0.5)
                mean.compute()
                mean.reset()

        after_each_step(log, model)

    assert series(run_ranks(job, 1).path) == {
        "MeanMetric": [[0, 0.75], [1, 0.75]],
        "eval/MeanMetric": [[0, 0.5], [1, 0.5]],
    }


def test_a_collection_has_its_own_names_and_a_logger_does_not_double_them():
    def job():
        from torch.utils.tensorboard import SummaryWriter

        both = torchmetrics.MetricCollection({"mean": Mean(), "max": Max()}, prefix="train_")

        def log(step):
            both(torch.tensor([1.0, 3.0]))
            both.compute()
            distlog.metric("mine", step)
            for name, value in (both.compute() | {"mine": step}).items():
                writer.add_scalar(name, value, step)

        with SummaryWriter("board") as writer:
            after_each_step(log)

    assert series(run_ranks(job, 1).path) == {
        "train_mean": [[0, 2], [1, 2]],
        "train_max": [[0, 3], [1, 3]],
        "mine": [[0, 0], [1, 1]],
    }


@pytest.mark.slow
def test_wandb_by_itself_and_under_the_frameworks():
    modes = {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    with_frameworks(JOBS / "loggers.py", is_cut_off=True, DISTLOG=None, **modes).wait(timeout=300)
    for mode in ("disabled", "offline"):
        assert series(mode) == {
            "acc": [[0, 0.5], [1, 0.5]],
            "val.f1": [[0, 0.25], [1, 0.25]],
            "seen": [[100, 0], [101, 1]],
        }
    assert list(series("lightning")) == ["epoch", "val_mean"]
    in_trainer = {one["source"] for one in cli_json("metrics", "trainer")["series"]}
    assert "trainer" in in_trainer and not in_trainer & {"wandb", "tensorboard"}

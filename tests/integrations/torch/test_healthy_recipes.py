"""Healthy ways to train and to resume, each of which comes near to a rule for a silent fault."""

import contextlib
import copy
import gc
import itertools
import math

import pytest
import torch
from ddp_job import BATCH, DDP, Net, batches, samples, train
from resumed_runs import audit
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import mse_loss
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset

from distlog.analysis.findings.learning import (
    diverging,
    empty_epoch,
    loss_spike,
    never_zeroed,
    not_learning,
    repeated_data,
    wrong_loop,
)
from distlog.analysis.record import Record
from distlog.testing import run_ranks


def loader(length, **options):
    return DataLoader(TensorDataset(*samples(length * BATCH, length)), BATCH, **options)


def adapt_at_test_time():
    model = Net(norm=True)
    train(model, batches(5))
    train(model.eval(), batches(5, part=1))


def evaluate_before_each_update():
    model = DDP(Net(norm=True))
    optimizer = SGD(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(batches(8)):
        optimizer.zero_grad()
        mse_loss(model.train()(x), y).backward()
        model.train(step < 2)
        optimizer.step()


def overflow_in_every_other_step():
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizer = SGD(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(batches(12)):
        optimizer.zero_grad()
        scaler.scale(mse_loss(model(x), y)).backward()
        if step % 2 == 0:
            model.head.bias.grad.fill_(math.inf)
        scaler.step(optimizer)
        scaler.update()


def copy_gradients_over_an_opponents():
    model = Net()
    weights = list(model.head.parameters())
    optimizer = SGD(weights, lr=0.01)
    for x, y in batches(12):
        model(x).sum().backward()
        own = torch.autograd.grad(mse_loss(model(x), y), weights)
        for weight, gradient in zip(weights, own, strict=True):
            weight.grad.copy_(gradient)
        optimizer.step()


def freeze_by_a_rate_of_0():
    model = Net()
    groups = [{"params": model.body.parameters(), "lr": 0}, {"params": model.head.parameters()}]
    train(model, batches(24), SGD(groups, lr=0.01))


def search_with_one_epoch_each():
    shuffled, ordered = loader(6, shuffle=True), loader(20)
    for _ in range(4):
        train(Net(), itertools.islice(ordered, 6))
    for _ in range(3):
        train(Net(), shuffled)


def train_until_a_stream_is_empty():
    chunks = [batches(3, part) for part in range(2)]

    class Stream(IterableDataset):
        def __iter__(self):
            return chunks.pop() if chunks else iter(())

    model, stream = Net(), DataLoader(Stream(), None)
    for _ in range(3):
        train(model, stream)


def attack_the_trained_model():
    model = Net()
    train(model, batches(30))
    for x, y in batches(60):
        mse_loss(model(x.requires_grad_()), y).backward()


def begin_a_harder_stage():
    model = Net()
    train(model, batches(60), Adam(model.parameters(), 0.01))
    noisy = ((x, y + 2.5 * torch.randn_like(y)) for x, y in batches(40, part=1))
    train(model, noisy, Adam(model.parameters(), 0.03))


RECIPES = {
    adapt_at_test_time: wrong_loop,
    evaluate_before_each_update: wrong_loop,
    overflow_in_every_other_step: wrong_loop,
    copy_gradients_over_an_opponents: never_zeroed,
    freeze_by_a_rate_of_0: not_learning,
    search_with_one_epoch_each: repeated_data,
    train_until_a_stream_is_empty: empty_epoch,
    attack_the_trained_model: loss_spike,
    begin_a_harder_stage: diverging,
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gets_no_warning(recipe):
    found = RECIPES[recipe].CHECK.find(Record(run_ranks(recipe, 1).path))
    assert [one.summary for one in found if one.severity != "note"] == []


def test_a_search_for_a_rate_is_meant_to_diverge():
    def job():
        model = Net()
        optimizer = Adam(model.parameters(), 1e-5)
        schedule = ExponentialLR(optimizer, 1.2)
        train(model, batches(100), optimizer, after_step=lambda step: schedule.step())

    found = run_ranks(job, 1).findings
    assert {one.severity for one in found} == {"note"}
    assert any(one.summary.startswith("the learning rate has kept growing") for one in found)


def test_no_weight_is_held_during_an_update_or_after_one_that_failed():
    class Replacing(SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                memory, weight.data = StorageWeakRef(weight.untyped_storage()), weight.data / 2
                assert memory.expired()
            raise MemoryError

    def job():
        model = Net()
        with contextlib.suppress(MemoryError):
            train(model, batches(1), Replacing(model.parameters()))
        memory = StorageWeakRef(model.head.weight.untyped_storage())
        del model
        gc.collect()
        assert memory.expired()

    run_ranks(job, 1)


def resumed(data=lambda resumes: batches(12, resumes), load=None):
    """Audits the second of two runs. The first saves after its last batch."""

    def job(resumes):
        model = DDP(Net())
        optimizer = Adam(model.parameters(), 0.01)
        parts = {"model": model, "optimizer": optimizer}
        parts["schedule"] = CosineAnnealingLR(optimizer, 100)
        if resumes:
            (load or restore)(parts, torch.load("last.pt"))
        for batch in data(resumes):
            train(parts["model"], [batch], optimizer)
            parts["schedule"].step()
        if not resumes:
            torch.save({name: part.state_dict() for name, part in parts.items()}, "last.pt")

    run_ranks(lambda: job(False), 1)
    return audit(run_ranks(lambda: job(True), 1))


def restore(parts, saved):
    for name, part in parts.items():
        part.load_state_dict(saved[name])


def zipped(resumes):
    return (batch for batch, _ in zip(loader(10), loader(25), strict=False))


def endless(resumes):
    order = itertools.cycle(BatchSampler(range(10 * BATCH), BATCH, drop_last=False))
    return itertools.islice(DataLoader(loader(10).dataset, batch_sampler=order), 30)


def fetched_ahead(resumes):
    now, ahead = itertools.tee(itertools.chain.from_iterable([loader(10)] * 3))
    pairs = zip(now, itertools.islice(ahead, 2, None), strict=False)
    return (batch for batch, _ in itertools.islice(pairs, 20))


@pytest.mark.parametrize("data", [zipped, endless, fetched_ahead])
def test_the_end_of_an_epoch_need_not_be_that_of_a_pass(data):
    assert resumed(data).startswith("clear: ")


def test_a_teacher_is_no_resume_even_if_its_keys_match_only_at_the_second_try():
    def load(parts, saved):
        teacher = parts["teacher"] = copy.deepcopy(parts["model"].module)
        teacher.load_state_dict(saved["model"], strict=False)
        teacher.load_state_dict({key[7:]: value for key, value in saved["model"].items()})

    def load_and_drop(parts, saved):
        load(parts, saved)
        del parts["teacher"]

    assert resumed(load=load).startswith("needless")
    assert "keys matched" not in resumed(load=load_and_drop)


def test_a_new_schedule_from_another_rate_is_meant():
    def load(parts, saved):
        restore(parts, saved)
        parts["optimizer"].param_groups[0].update(lr=0.003, initial_lr=0.003)
        parts["schedule"] = CosineAnnealingLR(parts["optimizer"], 100)

    assert resumed(load=load).startswith("clear")


def test_a_frozen_weight_in_an_optimizer_of_copies():
    def job():
        model = Net()
        weights = [weight.detach().clone().requires_grad_() for weight in model.parameters()]
        optimizer = Adam([*weights, torch.ones(1)])
        train(DDP(model), batches(2), optimizer)
        torch.save(model.state_dict(), "last.pt")

    assert run_ranks(job, 1).events("torch.training_state")

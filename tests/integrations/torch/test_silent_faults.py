"""Jobs that exit with 0 and are wrong."""

import math

import pytest
import torch
from ddp_job import BATCH, DDP, Net, batches, samples, spoilt, train
from launching import alarms, told
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from distlog.integrations.torch import weights
from distlog.recording import schedule
from distlog.testing import run_ranks


def only_alarm(job, ranks=3):
    [finding] = alarms(run_ranks(job, ranks))
    return finding


@pytest.mark.every_torch
def test_a_bypassed_wrapper():
    found = only_alarm(lambda: train(DDP(Net()).module))
    assert (found.code, found.severity, found.ranks) == ("replica_drift", "error", [0, 1, 2])
    assert "between steps 0 and 1, first in body.0.weight" in found.summary
    assert "never called" in told(found)


@pytest.mark.parametrize(("at", "between"), [(5, "5 and 6"), (70, "64 and 80")])
def test_a_rank_that_alone_changes_a_weight(at, between):
    def job(rank):
        model = DDP(Net())

        def nudge(step):
            if (rank, step) == (2, at):
                model.module.head.weight.data[0, 3] += 0.01

        train(model, batches(90), after_step=nudge)

    found = only_alarm(job)
    assert (found.code, found.ranks) == ("replica_drift", [2])
    assert f"between steps {between}, first in head.weight" in found.summary


@pytest.mark.parametrize("skipping_rank", [1, None])
def test_slow_steps_are_spot_checked_between_two_full_checks(monkeypatch, skipping_rank):
    def job(rank):
        # The ranks' clocks disagree about the length of a step.
        monkeypatch.setattr(weights, "spot_check_gap", lambda seconds: 2 if rank else 4)
        model = DDP(Net())

        def nudge(step):
            if (rank, step) == (skipping_rank, 70):
                for weight in model.parameters():
                    weight.data *= 1.01

        train(model, batches(76), after_step=nudge)

    run = run_ranks(job, 3)
    assert max(event.data["updates"] for event in run.events("torch.checksums")) == 64
    found = [(one.code, one.ranks, "between steps 64 and 72" in one.summary) for one in alarms(run)]
    assert found == ([("replica_drift", [1], True)] if skipping_rank else [])


@pytest.mark.parametrize(("seconds", "gap"), [(0, 512), (0.03, 512), (0.3, 64), (2, 8), (60, 1)])
def test_spot_checks_are_at_most_twenty_seconds_apart(seconds, gap):
    assert schedule.spot_check_gap(seconds) == gap


def test_a_rank_that_alone_loads_weights_into_a_large_model():
    def job(rank):
        net = Net()
        net.wide = torch.nn.Parameter(torch.ones(3_000_000), requires_grad=False)
        model = DDP(net)
        if rank == 0:
            net.load_state_dict({"wide": torch.zeros(3_000_000)}, strict=False)
        train(model, batches(3))

    found = only_alarm(job)
    assert (found.code, found.ranks) == ("replica_drift", [0]) and "first in wide" in found.summary


@pytest.mark.parametrize("is_a_loader", [True, False])
def test_the_same_data_on_all_ranks(is_a_loader):
    def job():
        loader = DataLoader(TensorDataset(*samples(BATCH * 20, 0)), BATCH, shuffle=True)
        train(DDP(Net()), loader if is_a_loader else batches(part=0))

    found = only_alarm(job)
    assert (found.code, found.ranks) == ("repeated_data", [0, 1, 2])


def test_only_the_ranks_that_share_their_data_are_named():
    assert only_alarm(lambda rank: train(DDP(Net()), batches(part=rank % 2))).ranks == [0, 2]


@pytest.mark.every_torch
def test_set_epoch_is_never_called_even_under_random_noise():
    def job():
        data = TensorDataset(*samples(BATCH * 30, 0))
        loader = DataLoader(data, BATCH, sampler=DistributedSampler(data))
        noisy = ((x + torch.randn_like(x) / 99, y) for _ in range(4) for x, y in loader)
        train(DDP(Net()), noisy)

    found = only_alarm(job)
    assert found.code == "repeated_data" and "set_epoch" in found.advice


def test_a_seed_that_is_set_again_for_each_epoch():
    def job(rank):
        model = DDP(Net())
        loader = DataLoader(TensorDataset(*samples(BATCH * 50, rank)), BATCH, shuffle=True)
        for _ in range(2):
            torch.manual_seed(1)
            train(model, loader)

    found = only_alarm(job, 2)
    assert (found.code, found.step) == ("repeated_data", 50) and "seed" in found.advice


@pytest.mark.parametrize("length", [1, 7])
def test_a_list_of_batches_over_and_over_is_a_note(length):
    [found] = run_ranks(lambda: train(DDP(Net()), list(batches(length)) * 20), 2).findings
    assert (found.code, found.severity) == ("repeated_data", "note")
    assert ("every 7 steps" if length > 1 else "the same batch in every") in found.summary


def test_a_layer_that_is_in_no_optimizer():
    def job():
        model = DDP(Net())
        train(model, optimizer=torch.optim.SGD(model.module.head.parameters(), lr=0.01))

    found = only_alarm(job)
    assert found.code == "not_learning" and "body.0.weight and body.0.bias" in found.summary


def test_an_optimizer_of_another_model():
    found = only_alarm(lambda: train(DDP(Net()), optimizer=torch.optim.SGD(Net().parameters())))
    assert found.code == "not_learning" and "head.weight" in found.summary


def test_a_rate_that_stays_0():
    def job():
        model = DDP(Net())
        train(model, optimizer=torch.optim.Adam(model.parameters(), lr=0.0))

    assert "'lr' stays 0" in only_alarm(job).summary


def test_gradients_that_are_cleared_before_the_step():
    def job():
        model = DDP(Net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        optimizer.register_step_pre_hook(lambda *_: optimizer.zero_grad())
        train(model, optimizer=optimizer)

    assert "most of the model did not change" in only_alarm(job).summary


@pytest.mark.parametrize("at", [5, pytest.param(1203, marks=pytest.mark.slow)])
def test_a_nan_keeps_its_rank_and_step(at):
    found = only_alarm(lambda: train(DDP(Net()), spoilt(at + 9, 1, at, math.nan)), 2)
    assert (found.code, found.severity, found.ranks, found.step) == ("non_finite", "error", [1], at)
    assert ("not at fault" in told(found)) == (at == 5)  # later, its output was not looked at


def test_a_nan_that_comes_through_the_gradients_names_no_rank():
    def job(rank):
        model, passes = DDP(Net()), iter(range(99))
        model.module.head.bias.register_hook(
            lambda g: g * math.nan if (rank, next(passes)) == (1, 13) else g
        )
        train(model)

    found = only_alarm(job)
    assert (found.code, found.ranks, found.step) == ("non_finite", [], 14)


@pytest.mark.parametrize("at", [137, pytest.param(1203, marks=pytest.mark.slow)])
def test_a_spike_keeps_its_rank_and_step(at):
    found = only_alarm(lambda: train(DDP(Net()), spoilt(at + 3, 1, at, 1000)), 2)
    assert (found.code, found.ranks, found.step) == ("loss_spike", [1], at)


def test_a_layer_that_is_unfrozen_after_ddp_has_wrapped_it():
    def job(rank):
        net = Net()
        net.body.requires_grad_(False)
        model = DDP(net)
        train(model, batches(10), torch.optim.SGD(net.head.parameters(), lr=0.01))
        net.body.requires_grad_(True)
        train(model, batches(10, part=9 + rank))

    found = only_alarm(job)
    assert found.code == "replica_drift" and "steps 10 and 11, first in body.0" in found.summary


@pytest.mark.parametrize(
    ("factor", "steps", "words"),
    [
        (lambda step: float(step < 5), 80, "0, or nearly 0, from step 5 to step 79"),
        (None, 400, "is never stepped"),
    ],
)
def test_a_schedule_that_ends_early_and_a_step_that_is_forgotten(factor, steps, words):
    def job():
        model = DDP(Net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor or (lambda step: 1))
        for x, _ in batches(steps):
            model(x).square().mean().backward()
            if factor:
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()

    assert words in only_alarm(job, 2).summary


@pytest.mark.parametrize(("calls", "ahead"), [(2, 1), (1, 3)])
def test_a_repeated_order_with_two_calls_a_batch_or_batches_fetched_ahead(calls, ahead):
    def job():
        data = TensorDataset(*samples(BATCH * 24, 0))
        model, loader = DDP(Net()), DataLoader(data, BATCH, sampler=DistributedSampler(data))
        for _ in range(2):
            groups = zip(*[iter(loader)] * ahead, strict=True)
            train(model, (batch for group in groups for batch in group * calls))

    assert "set_epoch" in only_alarm(job, 2).advice

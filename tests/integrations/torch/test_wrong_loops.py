"""Mistakes in a training loop from public reports, and the healthy loops that look like them."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from ddp_job import BATCH, DDP, Net, batches, samples, train
from launching import told
from resumed_runs import audit
from torch.nn.functional import mse_loss
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset
from versions import FSDP2_ON_CPU

from distlog.analysis.findings.learning import repeated_data, replica_drift, wrong_loop
from distlog.analysis.record import Record
from distlog.testing import run_ranks


def found_by(module, job, ranks=1):
    """One check is much quicker than all of `doctor`."""
    return list(module.CHECK.find(Record(run_ranks(job, ranks).path)))


def accumulate(before_pass, before_update=lambda model: None, make=Net):
    """Makes six updates of four passes."""
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for index, (x, y) in enumerate(batches(24)):
        before_pass(model, optimizer, index % 4)
        mse_loss(model(x), y).backward()
        if index % 4 == 3:
            before_update(model)
            optimizer.step()
            optimizer.zero_grad()


def sharded():
    from torch.distributed.fsdp import fully_shard

    return fully_shard(Net(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))


@pytest.mark.every_torch
@pytest.mark.parametrize(
    "make",
    [pytest.param(lambda: DDP(Net()), id="ddp"), pytest.param(sharded, marks=FSDP2_ON_CPU)],
)
def test_gradients_that_are_zeroed_between_the_passes_of_an_update(make):
    def job(rank):
        def zero(model, optimizer, place):
            if rank == 0:
                optimizer.zero_grad()
            elif place == 3:  # as Accelerate does, where `zero_grad` opens its block
                model.zero_grad(set_to_none=False)

        def clip(model):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)

        accumulate(zero, clip, make)

    [found] = found_by(wrong_loop, job, 2)
    assert (found.code, found.severity, found.ranks) == ("not_learning", "warning", [0, 1])
    assert found.summary.startswith("3 of the 4 backward passes of an update are thrown away")


def sum_by_hand():
    """Each pass is taken out and added up, as to clip each one."""
    total = []

    def take(model, optimizer=None, place=None):
        if model.head.weight.grad is not None:
            total.append([weight.grad for weight in model.parameters()])
        model.zero_grad()

    def give(model):
        take(model)
        for weight, parts in zip(model.parameters(), zip(*total, strict=True), strict=True):
            weight.grad = sum(parts)
        total.clear()

    accumulate(take, give)


def climb_first():
    """Each pass but the last only moves the weights, as in SAM."""

    def climb(model, optimizer, place):
        for weight in model.parameters() if place else ():
            weight.data.add_(weight.grad, alpha=1e-3)
        optimizer.zero_grad()

    accumulate(climb)


def attack_the_inputs():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in batches(6):
        mse_loss(model(x.requires_grad_()), y).backward()
        optimizer.zero_grad()
        mse_loss(model(x + x.grad.sign() / 10), y).backward()
        optimizer.step()


def test_loops_that_zero_on_purpose_lose_no_pass():
    loops = [lambda: accumulate(lambda *_: None), sum_by_hand, climb_first, attack_the_inputs]
    assert not run_ranks(lambda rank: loops[rank](), len(loops)).events("torch.discarded_passes")


@pytest.mark.every_torch
def test_only_the_rank_that_stays_in_eval_mode_is_named():
    def job(rank):
        model = Net(norm=rank != 1)  # without such a layer, the mode changes nothing
        later = [model.eval, model.eval, model.body.eval, lambda: model.eval().head.train()]
        train(model, batches(10), after_step=lambda step: step == 4 and later[rank]())
        train(Net(norm=True).eval(), batches(5))  # in that mode from the start

    [found] = found_by(wrong_loop, job, 4)
    assert (found.code, found.ranks, found.step) == ("not_learning", [0], 5)
    assert "its BatchNorm1d layers" in found.summary and "from step 5 to step 9" in told(found)


def test_short_epochs_that_never_get_past_the_first_batches():
    def job(rank):
        model, data = Net(), TensorDataset(*samples(40 * BATCH, rank))
        loader = DataLoader(data, BATCH, shuffle=rank == 1)
        source = iter(loader) if rank == 2 else loader
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(4):
            train(model, itertools.islice(source, 38 if rank == 3 else 6), optimizer)

    [found] = found_by(repeated_data, job, 4)
    assert (found.severity, found.ranks) == ("warning", [0])
    assert "the same first 6 of its loader's 40 batches" in found.summary


class BatchSamplerShard:
    """Stands for Accelerate's, which takes every n-th batch."""

    def __init__(self, batch_sampler):
        self.batch_sampler, self.num_processes = batch_sampler, dist.get_world_size()

    def __iter__(self):
        return itertools.islice(self.batch_sampler, dist.get_rank(), None, self.num_processes)


def test_data_that_is_divided_twice():
    def job(rank):
        data = TensorDataset(*samples(16 * BATCH, 0))
        sampler = DistributedSampler(data) if rank else range(len(data))
        shard = BatchSamplerShard(BatchSampler(sampler, BATCH, drop_last=False))
        train(Net(), DataLoader(data, batch_sampler=shard))

    [found] = found_by(repeated_data, job, 2)
    assert found.ranks == [1] and "twice, so an epoch has only 50% of it" in found.summary


def test_replicas_that_part_since_their_rates_differ():
    def job(rank):
        model = DDP(Net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def lower(step):
            if step == 4 + rank:
                optimizer.param_groups[0]["lr"] /= 2

        train(model, batches(8), optimizer, after_step=lower)

    [found] = found_by(replica_drift, job, 2)
    assert "In step 5 the learning rate was 0.005 on rank 0 and 0.01 on rank 1" in told(found)


def test_replicas_that_part_since_ddp_stops_reducing():
    def job():
        model = DDP(Net())
        train(model, batches(8), after_step=lambda step: step == 4 and model.double().float())

    [found] = found_by(replica_drift, job, 2)
    assert "DDP reduced no gradient in step 5" in told(found)


def test_an_average_that_was_saved_and_is_not_restored():
    def job(path=None, restore=None):
        def run():
            model = DDP(Net())
            average, optimizer = (
                copy.deepcopy(model.module),
                torch.optim.Adam(model.parameters(), 0.1),
            )
            parts = {"model": model, "average": average, "optimizer": optimizer}

            def follow(share=0.2):
                for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                    mean.data.lerp_(weight.data, share)

            if path:
                saved = torch.load(path)
                for name in saved.keys() - ({"average"} if restore is None else set()):
                    parts[name].load_state_dict(saved[name])
                follow(restore or 0)
            train(model, batches(8, part=bool(path)), optimizer, after_step=lambda step: follow())
            if not path:
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save(state, "all.pt")
                torch.save({name: state[name] for name in ("model", "optimizer")}, "part.pt")

        return run

    run_ranks(job(), 1)
    assert "now holds other values" in audit(run_ranks(job("all.pt"), 1))
    assert "now holds the trained weights" in audit(run_ranks(job("all.pt", 1.0), 1))
    assert audit(run_ranks(job("all.pt", 0.01), 1)).startswith("clear")  # updated once already
    assert audit(run_ranks(job("part.pt", 1.0), 1)).startswith("clear")  # never saved

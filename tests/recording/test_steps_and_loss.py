"""The steps and the loss are the script's own, however it makes its updates."""

import json
from pathlib import Path

import pytest
import torch
from ddp_job import DDP, Net, batches, train
from launching import JOBS, alarms, cli_json, forked, told
from torch import nn
from torch.nn.functional import mse_loss
from versions import FSDP2_ON_CPU

from distlog.testing import run_ranks

CASES = JOBS / "parallel_cases.py"


def series_of(run, rank=0):
    found = cli_json("metrics", run.path, f"--rank={rank}")["series"]
    return {one["name"]: dict(one["points"]) for one in found}


def steps_of(run):
    return cli_json("show", run.path)["steps"]


def keep(losses):
    Path("losses.json").write_text(json.dumps(losses))


def kept(first=0):
    return pytest.approx(dict(enumerate(json.loads(Path("losses.json").read_text()), first)))


def backward(model, batch, parts=1):
    loss = mse_loss(model(batch[0]), batch[1]) / parts
    loss.backward()
    return loss.item()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def growing_accumulation(model):
    optimizer, data = sgd(model), batches(100)
    for parts in (1, 1, 1, 1, 2, 2, 2, 2, 5, 3):
        yield sum(backward(model, next(data), parts) for _ in range(parts))
        optimizer.step()
        optimizer.zero_grad()


def direct_forward(model):
    optimizer = sgd(model)
    for batch in batches(10):
        yield backward(model.forward, batch)
        optimizer.step()


def skipping_scaler(model):
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    for x, y in batches(10):
        model.zero_grad()
        loss = mse_loss(model(x), y) * 100
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss.item()


def skipping_script(model):
    optimizer = sgd(model)
    for index, batch in enumerate(batches(10)):
        optimizer.zero_grad()
        yield backward(model, batch)
        if index not in (4, 5):
            optimizer.step()


def state_set_up_first(model):
    optimizer = sgd(model)
    optimizer.step()
    for batch in batches(10):
        yield backward(model, batch)
        optimizer.step()
        optimizer.step()


def optimizer_left_unused(model):
    optimizer, _unused = sgd(model), sgd(nn.Linear(1, 1))
    for batch in batches(10):
        yield backward(model, batch)
        optimizer.step()


def optimizer_for_each_layer(model):
    optimizers = [torch.optim.SGD([weight], lr=0.01) for weight in model.parameters()]
    for batch in batches(10):
        yield backward(model, batch)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def optimizer_empty_between_updates(model):
    """DeepSpeed's ZeRO-3 does this."""
    optimizer, data = sgd(model), batches(20)
    [group] = optimizer.param_groups
    for _ in range(10):
        group["params"] = []
        yield sum(backward(model, next(data), 2) for _ in range(2))
        group["params"] = list(model.parameters())
        optimizer.step()


def update_forgotten(model):
    optimizer = sgd(model)
    for batch in batches(10):
        yield backward(model, batch)
        optimizer.zero_grad()


def no_optimizer(model):
    for batch in batches(10):
        yield backward(model, batch)


def closure(model):
    optimizer = sgd(model)
    for batch in batches(10):
        yield optimizer.step(lambda batch=batch: optimizer.zero_grad() or backward(model, batch))


def compiled_optimizer(model):
    optimizer = sgd(model)
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    for batch in batches(10):
        yield backward(model, batch)
        update()
        model.zero_grad()


LOOPS = [
    growing_accumulation,
    direct_forward,
    skipping_scaler,
    skipping_script,
    state_set_up_first,
    optimizer_left_unused,
    optimizer_for_each_layer,
    optimizer_empty_between_updates,
    update_forgotten,
    no_optimizer,
    closure,
    compiled_optimizer,
]


@pytest.mark.parametrize("wrap", [DDP, lambda net: net], ids=["DDP", "bare"])
@pytest.mark.parametrize("loop", LOOPS)
def test_each_round_of_a_loop_is_a_step_with_its_loss(loop, wrap):
    run = run_ranks(lambda: keep(list(loop(wrap(Net())))), 1)
    assert (steps_of(run), series_of(run)["loss"]) == (10, kept())


def test_an_optimizer_that_needs_no_gradients_is_counted():
    def job():
        optimizer = sgd(Net())
        for _ in range(12):
            optimizer.step()

    assert steps_of(run_ranks(job, 1)) == 12


def test_passes_are_counted_once_the_optimizer_has_fallen_silent():
    def job():
        model = Net()
        _unused = sgd(model)
        for batch in batches(600):
            backward(model, batch)

    assert steps_of(run_ranks(job, 1)) == 600


@FSDP2_ON_CPU
def test_where_gradients_are_summed_the_loss_is_the_sum_of_the_ranks():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def job(rank):
        model = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
        model.set_gradient_divide_factor(1.0)
        model.set_force_sum_reduction_for_comms(True)
        optimizer = sgd(model)
        loss = torch.tensor(backward(model, next(batches()), parts=2))
        optimizer.step()
        torch.distributed.all_reduce(loss)
        if rank == 0:
            keep([loss.item()])

    run = run_ranks(job, 2)
    assert {0: sum(series_of(run, rank)["loss"][0] for rank in (0, 1)) / 2} == kept()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        ("healthy_accumulation", 2),
        ("healthy_compiled_in_ddp", 2),
        ("healthy_compiled_fsdp", 2),
        ("healthy_tensor_parallel", 2),
        ("healthy_two_dimensions", 4),
        ("healthy_pipeline", 2),
    ],
)
def test_a_parallel_job_gets_the_figures_that_it_prints(case, ranks, capfd):
    run = forked(CASES, case, ranks=ranks)
    truth = json.loads(capfd.readouterr().out.partition("TRUTH ")[2].splitlines()[0])
    series = cli_json("metrics", run.path)["series"]
    last = [one["points"][-1] for one in series if one["name"] == "loss"]
    assert steps_of(run) == truth["steps"]
    assert {step for step, _ in last} == {truth["steps"] - 1}
    assert sum(loss for _, loss in last) / len(last) == pytest.approx(truth["loss"], rel=1e-4)
    assert {one["name"] for one in series} <= {"loss", "lr", "grad_norm"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "steps_of_losses"),
    [("healthy_two_phases", [range(30), range(30, 60)]), ("healthy_adversaries", [range(30)] * 2)],
)
def test_each_of_two_models_has_its_loss(case, steps_of_losses):
    run = forked(CASES, case)
    found = series_of(run)
    assert [list(found["loss"]), list(found["loss_2"])] == list(map(list, steps_of_losses))
    assert steps_of(run) == steps_of_losses[1].stop
    assert [one.code for one in alarms(run) if one.code != "straggler"] == []


@pytest.mark.slow
def test_the_count_goes_on_when_a_second_optimizer_takes_over():
    first = forked(CASES, "second_optimizer", check=False).findings[0]
    assert (first.code, first.step) == ("crash", 65)


def train_from(path, loading_ranks=(0, 1), save=lambda state: state):
    def job(rank):
        if Path(path).exists() and rank in loading_ranks:
            torch.load(path)
        model = DDP(Net())
        optimizer = sgd(model)
        for batch in batches(4):
            backward(model, batch)
            optimizer.step()
        if rank == 0:
            torch.save(save({"model": model.state_dict(), "done": True}), path)

    run = run_ranks(job, 2)
    return [list(series_of(run, rank)["loss"]) for rank in (0, 1)]


def test_each_resume_goes_on_from_its_checkpoint_also_on_a_rank_that_did_not_load_it():
    assert train_from("last.pt") == [[0, 1, 2, 3]] * 2
    assert train_from("last.pt") == [[4, 5, 6, 7]] * 2
    assert train_from("last.pt", loading_ranks=[0]) == [[8, 9, 10, 11]] * 2


def test_a_resume_goes_on_from_its_checkpoint_after_a_step_that_only_sets_up_the_optimizer():
    def job(rank):
        model = DDP(Net())
        optimizer = sgd(model)
        for number, batch in enumerate(batches(4)):
            backward(model, batch)
            optimizer.step()
            if (number, rank) == (0, 0):
                torch.load("last.pt")
            torch.distributed.barrier()
        raise ValueError("bad sample")

    train_from("last.pt")
    run = run_ranks(job, 2, check=False)
    assert [list(series_of(run, rank)["loss"]) for rank in (0, 1)] == [[0, 4, 5, 6]] * 2
    assert "Resuming from it loses 3 steps" in told(run.findings[0])


def test_a_run_that_starts_from_the_weights_of_another_counts_from_0():
    for _ in range(2):
        assert train_from("model.pt", save=lambda state: state["model"]) == [[0, 1, 2, 3]] * 2


def test_a_resumed_run_that_fails_loses_only_its_own_steps():
    def job():
        torch.load("last.pt")
        train(data=batches(3))
        raise ValueError("bad sample")

    train_from("last.pt")
    first = run_ranks(job, 1, check=False).findings[0]
    assert first.step == 7 and "Resuming from it loses 3 steps" in told(first)


def test_updates_take_over_from_a_pipeline_that_has_ended(monkeypatch):
    monkeypatch.syspath_prepend(JOBS)

    def job():
        import click_model
        from torchrec.distributed import TrainPipelineSparseDist

        cpu = torch.device("cpu")
        pipeline = TrainPipelineSparseDist(*click_model.build(cpu), cpu)
        data = click_model.batches(3, 64, seed=0)
        for _ in range(3):
            pipeline.progress(data)
        train(data=batches(4))

    assert steps_of(run_ranks(job, 1)) == 7

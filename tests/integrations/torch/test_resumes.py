"""Real resumes, each of which forgets one thing or nothing."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ddp_job import BATCH, DDP, Net, batches, samples, spoilt, train
from resumed_runs import audit
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, TensorDataset

from distlog.analysis.findings.finding import verdict
from distlog.testing import run_ranks

SAVED = 12  # steps


def job(path=None, forget=(), warm_up=8, steps=SAVED, lr=0.01):
    def run():
        model, done = DDP(Net(norm=True)), 0
        optimizer = torch.optim.Adam(model.parameters(), lr=lr)
        scheduler = LambdaLR(optimizer, lambda step: min((step + 1) / warm_up, 1))
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        if path:
            saved = torch.load(path)
            done = 0 if "data" in forget else saved["done"]
            if "prefix" in forget:
                model.module.load_state_dict(saved["model"], strict=False)
            if "buffers" in forget:
                weights = {name: saved["model"][name] for name, _ in model.named_parameters()}
                model.load_state_dict(weights, strict=False)
            for name in parts.keys() - set(forget):
                parts[name].load_state_dict(saved[name])
        data = list(batches(done + steps))[done:]
        train(model, data, optimizer, after_step=lambda step: scheduler.step())
        if dist.get_rank() == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"done": done + steps}, "later.pt" if path else "last.pt")

    return run


@pytest.mark.every_torch
def test_each_thing_that_a_resume_forgets_is_named():
    run_ranks(job(), 2)
    text = audit(run_ranks(job("last.pt"), 2))
    assert (
        text.startswith("clear: the load restored 6 weights, ")
        and "12 moments from step 11" in text
    )

    text = audit(run_ranks(job("last.pt", ["model", "prefix", "data"], steps=SAVED + 2), 1))
    assert "none of the checkpoint's 9 keys matched" in text and "module.body.0.weight" in text
    assert "the data is read again: " in text and "trained on, from step 0 on" in text

    text = audit(run_ranks(job("last.pt", ["model", "buffers", "optimizer"]), 1))
    assert "body.1.running_mean" in text and "the optimizer's state starts afresh" in text


def test_a_second_resume_that_warms_up_again_is_known_by_the_first_run():
    run_ranks(job(), 1)
    run_ranks(job("last.pt"), 1)

    text = audit(run_ranks(job("later.pt", ["scheduler"]), 1))
    assert "warms up again" in text and "rate was 0.01 at the save, and is 0.0025" in text
    assert audit(run_ranks(job("last.pt", ["scheduler"], warm_up=5), 1)).startswith("clear")


def test_fine_tuning_and_evaluation_are_no_resumes():
    run_ranks(job(), 1)
    tuned = run_ranks(job("last.pt", ["optimizer", "scheduler", "data"], lr=0.001), 1)
    assert audit(tuned).startswith("needless: the job takes only weights from")

    def evaluate():
        model = DDP(Net(norm=True)).eval()
        model.load_state_dict(torch.load("last.pt")["model"])
        with torch.no_grad():
            for x, _ in batches():
                model(x)

    assert audit(run_ranks(evaluate, 1)) == "needless: the job did not train after its load"


def model_and_adam(resumes):
    model = DDP(Net())
    optimizer = torch.optim.Adam(model.parameters())
    if resumes:
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer


def test_an_averaged_copy_and_the_best_weights_at_the_end_are_no_faults():
    def averaged(resumes):
        def run():
            model, optimizer = model_and_adam(resumes)
            first = copy.deepcopy(model.state_dict())
            train(model, batches(6, part=resumes), optimizer)
            mean = {name: (first[name] + now) / 2 for name, now in model.state_dict().items()}
            torch.save(
                {"model": mean, "optimizer": optimizer.state_dict()}, f"{resumes * 'x'}last.pt"
            )
            model.load_state_dict(torch.load("last.pt")["model"])

        return run

    run_ranks(averaged(False), 1)
    assert audit(run_ranks(averaged(True), 1)).startswith("unknown: the checkpoint holds other")


@pytest.mark.parametrize("swaps", [False, True])
def test_a_save_with_other_weights_swapped_in_is_not_clear(swaps):
    def run(resumes):
        model, optimizer = model_and_adam(resumes)
        average = copy.deepcopy(model.state_dict())
        train(model, batches(6, part=resumes), optimizer)
        trained = copy.deepcopy(model.state_dict())
        model.load_state_dict(average if swaps else trained)
        if not resumes:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, "last.pt")
        model.load_state_dict(trained)
        train(model, batches(2, part=5), optimizer)

    run_ranks(lambda: run(False), 1)
    expected = (
        "unknown: the checkpoint holds other weights"
        if swaps
        else "clear: the load restored 4 weights"
    )
    assert audit(run_ranks(lambda: run(True), 1)).startswith(expected)


def test_a_target_network_may_be_synced_after_the_load_and_an_average_may_not():
    def run(resumes, is_average):
        model, optimizer = model_and_adam(resumes)
        other = copy.deepcopy(model.module)

        def update(step):
            share = 0.1 if is_average else float(step % 4 == 1)
            for old, new in zip(other.parameters(), model.parameters(), strict=True):
                old.data.lerp_(new.data, share)

        train(model, batches(8, part=resumes), optimizer, after_step=update)
        parts = {"model": model, "optimizer": optimizer, "other": other}
        if not resumes:
            torch.save({name: part.state_dict() for name, part in parts.items()}, "last.pt")

    run_ranks(lambda: run(False, True), 1)
    assert "now holds the trained weights" in audit(run_ranks(lambda: run(True, True), 1))
    assert audit(run_ranks(lambda: run(True, False), 1)).startswith("unknown: a saved copy")


@pytest.mark.parametrize("steps", [7, 20])
def test_a_fixed_order_of_data_may_begin_again_only_at_the_end_of_an_epoch(steps):
    def epoch(resumes):
        def run():
            model, optimizer = model_and_adam(resumes)
            loader = DataLoader(TensorDataset(*samples(20 * BATCH, 0)), BATCH)
            train(model, (batch for _, batch in zip(range(steps), loader, strict=False)), optimizer)
            if not resumes:
                torch.save(
                    {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt"
                )

        return run

    run_ranks(epoch(False), 1)
    text = audit(run_ranks(epoch(True), 1))
    assert text.startswith("clear: ") if steps == 20 else "delivered 7 of its 20" in text


def test_sharded_weights_and_moments_add_up_in_another_world_size():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def sharded(resumes, spoils=False):
        def run():
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            model = fully_shard(Net(), mesh=mesh)
            optimizer = torch.optim.Adam(model.parameters())
            if resumes:
                weights, moments = get_state_dict(model, optimizer)
                dcp.load({"model": weights, "optimizer": moments}, checkpoint_id="last")
                set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
            if spoils:
                model.head.reset_parameters()
            train(model, batches(6, part=dist.get_rank() + 10 * resumes), optimizer)
            if not resumes:
                weights, moments = get_state_dict(model, optimizer)
                dcp.async_save(
                    {"model": weights, "optimizer": moments}, checkpoint_id="last"
                ).result()

        return run

    run_ranks(sharded(False), 2)
    assert audit(run_ranks(sharded(True), 3)).startswith(
        "clear: the load restored 4 weights and 8 moments"
    )
    text = audit(run_ranks(sharded(True, spoils=True), 1))
    assert "did not restore 2 of 4 compared weights: head.weight and" in text


@pytest.mark.parametrize("harm", ["nan", "drift"])
def test_the_verdict_passes_over_a_checkpoint_that_was_saved_after_the_harm(harm):
    def run(rank):
        model = DDP(Net())

        def after_step(step):
            if (harm, rank, step) == ("drift", 1, 7):
                model.module.head.bias.data += 1
            if rank == 0 and step % 5 == 4:
                torch.save(model.state_dict(), f"model-{step}.pt")
            if (rank, step) == (0, 16):
                raise ValueError("bad sample")

        train(model, spoilt(20, 1, 7, float("nan") if harm == "nan" else 1), after_step=after_step)

    text = " ".join(verdict(run_ranks(run, 2, check=False).findings).split())
    assert (
        "Checkpoint: the last healthy one is" in text and "model-4.pt, saved after step 4." in text
    )
    why = "the loss became non-finite at step 7" if harm == "nan" else "the replicas diverged"
    assert f"model-14.pt was saved after {why}" in text

"""What is recorded equals what the script itself sees."""

import csv
import io
import json
import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from ddp_job import DDP, Net, batches, spoilt, train
from launching import cli, cli_json, python, script
from torch.nn.functional import mse_loss

import distlog
from distlog.testing import run_ranks


def points(run, rank=0):
    series = cli_json("metrics", run.path, f"--rank={rank}")["series"]
    return {one["name"]: one["points"] for one in series}


def keep(name, seen):
    Path(f"{name}.json").write_text(json.dumps(seen))


def kept(name):
    return [list(pair) for pair in enumerate(json.loads(Path(f"{name}.json").read_text()))]


@pytest.mark.every_torch
@pytest.mark.parametrize("wrap", [DDP, lambda net: net], ids=["DDP", "bare"])
def test_each_ranks_loss_norm_and_rate_with_no_scalers_factor(wrap):
    def job(rank):
        model, scaler = wrap(Net()), torch.amp.GradScaler("cpu", growth_interval=8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        schedule, losses, norms = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5), [], []
        for x, y in batches(12):
            optimizer.zero_grad()
            loss = mse_loss(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            losses.append(loss.item())
        keep(f"loss{rank}", losses)
        keep(f"norm{rank}", norms)

    run = run_ranks(job, 2)
    for rank in (0, 1):
        assert points(run, rank) == {
            "loss": kept(f"loss{rank}"),
            "grad_norm": kept(f"norm{rank}"),
            "lr": [[0, 0.02], [5, 0.01], [10, 0.005]],
            "grad_scale": [[0, 65536], [8, 131072]],
            "skipped_steps": [[0, 0]],
        }


def test_two_models_from_one_line_get_a_series_each():
    def job():
        models = Net(), Net()
        optimizers = [
            torch.optim.SGD(m.parameters(), lr=lr) for m, lr in zip(models, (0.1, 0.2), strict=True)
        ]
        for step, (x, y) in enumerate(batches(6)):
            distlog.step(step)
            for factor, model in enumerate(models):
                (mse_loss(model(x), y) * 0 + factor).backward()
            for optimizer in optimizers:
                optimizer.step()

    expected = {name: [[step, n] for step in range(6)] for n, name in enumerate(["loss", "loss_2"])}
    assert points(run_ranks(job, 1)) == expected | {"lr": [[0, 0.1]], "lr_2": [[0, 0.2]]}


def test_a_users_metric_takes_any_single_number_and_names_what_it_cannot(capfd):
    given = [
        3,
        0.5,
        np.float32(2),
        np.array([4.0]),
        torch.tensor([[5]]),
        torch.ones((), requires_grad=True),
    ]

    def job():
        for step, value in enumerate(given):
            distlog.step(step)
            distlog.metric("=mine", value)
        distlog.metric("wide", torch.ones(2))
        distlog.metric("text", "0.5")

    run = run_ranks(job, 1)
    assert points(run) == {"=mine": [[0, 3], [1, 0.5], [2, 2], [3, 4], [4, 5], [5, 1]]}
    assert "metric 'wide' is not recorded" in capfd.readouterr().err
    rows = list(csv.DictReader(io.StringIO(cli("metrics", run.path, "--csv"))))
    assert (rows[1]["name"], rows[1]["step"], rows[1]["value"]) == ("'=mine", "1", "0.5")


def test_metric_does_nothing_while_distlog_is_off():
    python(script("import distlog; distlog.metric('a', 1)"), DISTLOG=None).wait()
    assert not Path("runs").exists()


def test_values_that_wait_for_their_batch_outlive_a_kill():
    def job():
        for step in range(300):
            distlog.step(step)
            distlog.metric("square", step**2)
        os.kill(os.getpid(), signal.SIGKILL)

    assert points(run_ranks(job, 1, check=False)) == {"square": [[s, s**2] for s in range(300)]}


def test_later_steps_come_in_windows_and_what_stands_out_stays_exact():
    def value(step):
        return {2500: 1e4, 2800: math.nan}.get(step, 2 + math.sin(step))

    def job():
        for step in range(3000):
            distlog.step(step)
            distlog.metric("wave", value(step))

    run = run_ranks(job, 1)
    [series] = cli_json("metrics", run.path)["series"]
    assert series["points"][:1000] == [[step, value(step)] for step in range(1000)]
    assert len(series["points"]) < 1060
    assert [2500, 1e4] in series["points"] and [2800, "NaN"] in series["points"]
    for window in series["windows"]:
        exact = [value(step) for step in range(window["first_step"], window["last_step"] + 1)]
        found = [window[field] for field in ("values", "mean", "min", "max")]
        assert found == pytest.approx([len(exact), np.mean(exact), min(exact), max(exact)])
    assert run.sql("SELECT sum(count) AS n, max(step) AS last FROM metrics") == [
        {"n": 3000, "last": 2999}
    ]


def test_tensorboards_scalars_keep_their_steps_and_leave_the_loss_its_name():
    def job():
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter("board") as writer:
            train(
                DDP(Net()),
                batches(3),
                after_step=lambda step: writer.add_scalar("loss", step, 10 * step),
            )
            writer.add_scalars("eval", {"auc": torch.tensor(0.75)})

    found = points(run_ranks(job, 1))
    assert found["tensorboard/loss"] == [[0, 0], [10, 1], [20, 2]]
    assert (found["eval/auc"], len(found["loss"])) == ([[2, 0.75]], 3)


def test_the_terminal_shows_a_nan_and_fits_100_columns():
    run = run_ranks(lambda: train(DDP(Net()), spoilt(150, 1, 140, math.nan)), 2)
    lines = cli("metrics", run.path).splitlines()
    assert lines[0] == "loss, the mean of ranks 0-1" and lines[1].endswith("!")
    assert max(map(len, lines)) <= 100
    with pytest.raises(distlog.RunError, match="The metrics are loss and lr"):
        cli("metrics", run.path, "--name=los")

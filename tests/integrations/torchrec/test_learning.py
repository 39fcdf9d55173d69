"""Tables that do not learn, and TorchRec's own metrics and rates."""

import json
from pathlib import Path

import pytest
import torch
from launching import JOBS, alarms, cli_json, forked
from small_model import BATCH, CPU, KEYS, ROWS, Model, placed, planned
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as by_hand
from torchrec.metrics import metrics_config
from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

import distlog
from distlog.testing import run_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def same_weights():
    """These losses are mostly noise, in which other weights might show a rise."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def steps(model, optimizer, count=12):
    for step in range(count):
        random = torch.Generator().manual_seed(step * 10 + torch.distributed.get_rank())
        ids = torch.randint(ROWS, (len(KEYS) * BATCH,), generator=random)
        optimizer.zero_grad()
        model(KeyedJaggedTensor(KEYS, ids, lengths=torch.ones_like(ids))).div(1000).backward()
        optimizer.step()
        yield step


@pytest.mark.parametrize(
    ("case", "tables", "words"),
    [
        ("adam_misses_the_tables", ["t_a", "t_b"], "kernel's own exact_sgd"),
        ("frozen_tables", ["t_a", "t_b"], "stays 0"),
        ("empty_feature", ["t_b"], "never got an id for 'b'"),
    ],
)
def test_a_table_that_does_not_learn(case, tables, words):
    [finding] = forked(JOBS / "table_cases.py", case).findings
    assert (finding.code, finding.severity, finding.tables) == ("not_learning", "warning", tables)
    assert words in finding.summary


@pytest.mark.parametrize("case", ["rare_feature", "sgd_is_given_the_tables"])
def test_its_healthy_look_alike(case):
    assert forked(JOBS / "table_cases.py", case).findings == []


def with_a_replicated_table(model):
    choices = {name: by_hand.table_wise(rank=int(name != "a")) for name in "abc"}
    plan = placed(model, d=by_hand.data_parallel(), **choices)
    model = DistributedModelParallel(model, device=CPU, plan=plan)
    return model, [weight for _, weight in in_backward_optimizer_filter(model.named_parameters())]


@pytest.mark.every_torch
@pytest.mark.parametrize(("change", "expected"), [(1, ["replica_drift"]), (0, [])])
def test_a_data_parallel_table_is_a_replica(change, expected):
    def job(rank):
        model, dense = with_a_replicated_table(Model())
        for step in steps(model, torch.optim.SGD(dense, lr=0.01)):
            if (rank, step) == (1, 4):
                dense[-1].data[7] += change

    found = alarms(run_ranks(job, 2))
    assert [finding.code for finding in found] == expected
    assert all("embedding_bags.d.weight" in finding.summary for finding in found)


def test_fused_settings_that_differ_from_the_dense_ones_are_a_note():
    def job():
        model = Model()
        fused = [model.sparse.embedding_bags[name].weight for name in "abc"]
        _apply_optimizer_in_backward(torch.optim.Adagrad, fused, {"lr": 0.1, "eps": 0.5})
        model, dense = with_a_replicated_table(model)
        list(steps(model, torch.optim.Adagrad(dense, lr=0.1)))

    [note] = run_ranks(job, 2).findings
    assert note.severity == "note" and "eps 0.5 where Adagrad has 1e-10" in note.summary


@pytest.mark.parametrize("rate", ["none", "given", "set later"])
def test_tables_that_are_left_at_the_default_rate(rate):
    def job():
        model = Model()
        if rate == "given":  # as in TorchRec's examples, where only the defaults of eps differ
            _apply_optimizer_in_backward(RowWiseAdagrad, model.sparse.parameters(), {"lr": 0.01})
        model = DistributedModelParallel(model, device=CPU, plan=planned(model))
        dense = [torch.nn.Parameter(torch.ones(1))]
        for group in model.fused_optimizer.param_groups if rate == "set later" else ():
            group["lr"] = 0.3
        model.fused_optimizer.step()
        list(steps(model, torch.optim.Adagrad(dense, lr=0.3)))

    found = [(one.code, one.tables) for one in run_ranks(job, 2).findings]
    assert found == ([("not_learning", ["a", "b", "c", "d"])] if rate == "none" else [])


def test_a_fused_rate_is_recorded_from_the_step_in_which_it_holds():
    def job():
        model = Model()
        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.0})
        model = DistributedModelParallel(model, device=CPU, plan=planned(model))
        for step in steps(model, model.fused_optimizer, 40):
            for group in model.fused_optimizer.param_groups:
                group["lr"] = 0.25 if step >= 20 else 0.0

    run = run_ranks(job, 2)
    series = cli_json("metrics", run.path, "--name=fused_lr/sparse")["series"]
    assert [one["points"] for one in series] == [[[0, 0], [21, 0.25]]] * 2
    assert alarms(run) == []


def test_ne_is_what_the_script_computes():
    def job(rank):
        config = metrics_config.DefaultMetricsConfig
        metrics = generate_metric_module(RecMetricModule, config, 64, 2, rank, {}, CPU)
        seen = []
        for step in range(4):
            distlog.step(step)
            labels = (torch.rand(64) > 0.5).float()
            metrics.update(
                {"label": labels, "prediction": torch.rand(64), "weight": torch.ones(64)}
            )
            seen.append([step, float(metrics.compute().get("ne-DefaultTask|lifetime_ne", 0))])
        Path(f"{rank}.json").write_text(json.dumps(seen))

    run = run_ranks(job, 2)
    first = cli_json("metrics", run.path, "--name=*lifetime_ne")["series"][0]
    assert first["points"] == json.loads(Path("0.json").read_text())

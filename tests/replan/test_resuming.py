"""Checkpoints are really saved and loaded, and have to bear out what the advice says of them."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from launching import JOBS, cli, cli_json, forked
from small_model import CPU, KEYS, ROWS, Model
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as by_hand
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from versions import needs

from distlog.analysis.plans import all_plans
from distlog.analysis.plans.resuming import Checkpoints
from distlog.cli.terminal import open_record
from distlog.store.layout import RunError
from distlog.testing import run_ranks

pytestmark = pytest.mark.slow
LAYOUTS = {
    "whole": lambda: by_hand.table_wise(0, compute_kernel="fused"),
    "moved": lambda: by_hand.table_wise(1, compute_kernel="fused"),
    "rows": lambda: by_hand.row_wise(compute_kernel="fused"),
    "halves": lambda: by_hand.column_wise([0, 1], compute_kernel="fused"),
    "swapped": lambda: by_hand.column_wise([1, 0], compute_kernel="fused"),
    "replicas": by_hand.data_parallel,
}
# The layout of the save, then those of the loads.
CHANGES = {"whole": ["moved", "rows", "halves", "replicas"], "halves": ["halves", "swapped"]}


def sharded(optimizer, layout):
    model, sharder = Model(), EmbeddingBagCollectionSharder({"optimizer": optimizer})
    layouts = {"a": "whole", "b": layout, "c": "moved", "d": "moved"}
    choices = {name: LAYOUTS[kind]() for name, kind in layouts.items()}
    plan = by_hand.construct_module_sharding_plan(model.sparse, choices, sharder, device_type="cpu")
    plan = ShardingPlan({"sparse": plan})
    return DistributedModelParallel(model, device=CPU, plan=plan, sharders=[sharder])


def step(model):
    """Returns rows of the table b, as they were before the step."""
    ids = torch.arange(0, ROWS, 100).repeat(len(KEYS))
    rows = model.module.sparse(KeyedJaggedTensor(KEYS, ids, lengths=torch.ones_like(ids)))["b"]
    (rows * torch.arange(rows.numel()).view_as(rows)).sum().backward()
    return rows.detach()


def state_of(model, optimizer):
    state = {"model": model.state_dict()}
    if optimizer != EmbOptimType.EXACT_SGD:
        state["optimizer"] = model.fused_optimizer.state_dict()
    return state


def goes_on_alike(model, optimizer, is_per_rank, expected):
    state, has_loaded = state_of(model, optimizer), torch.ones(1)
    try:
        if is_per_rank:
            state = torch.load(f"{dist.get_rank()}.pt", weights_only=False)
        else:
            dcp.load(state, checkpoint_id="folder")
        model.load_state_dict(state["model"])
        if "optimizer" in state:
            model.fused_optimizer.load_state_dict(state["optimizer"])
    except (Exception, dcp.CheckpointException):
        has_loaded.zero_()
    dist.all_reduce(has_loaded, dist.ReduceOp.MIN)
    return bool(has_loaded) and torch.allclose(torch.cat([step(model), step(model)]), expected)


@needs("torchrec", "1.3", "choosing a kernel by hand")
@pytest.mark.parametrize(
    ("name", "is_per_rank"),
    [
        ("EXACT_SGD", False),
        ("EXACT_ADAGRAD", False),
        ("EXACT_ROWWISE_ADAGRAD", False),
        ("EMAINPLACE_ROWWISE_ADAGRAD", False),
        ("EXACT_ADAGRAD", True),
    ],
)
def test_a_plan_has_obstacles_exactly_where_training_does_not_go_on_alike(name, is_per_rank):
    if not (optimizer := EmbOptimType.__members__.get(name)):
        pytest.skip(f"this FBGEMM has no {name}")

    def job(rank):
        outcomes = []
        for first, later in CHANGES.items():
            model = sharded(optimizer, first)
            step(model)
            dcp.save(state_of(model, optimizer), checkpoint_id="folder")
            torch.save(state_of(model, optimizer), f"{rank}.pt")
            expected = torch.cat([step(model), step(model)])
            for layout in later:
                model = sharded(optimizer, layout)
                outcomes.append(goes_on_alike(model, optimizer, is_per_rank, expected))
        Path(f"{rank}.json").write_text(json.dumps(outcomes))

    plans, predicted = iter(all_plans(open_record(run_ranks(job, 2).path))), []
    for later in CHANGES.values():
        saved = Checkpoints(next(plans), is_per_rank)
        predicted += [not saved.obstacles(next(plans).plan) for _ in later]
    assert predicted == json.loads(Path("0.json").read_text())
    assert True in predicted and False in predicted


def case(*arguments, **settings):
    return forked(JOBS / "replan_cases.py", *arguments, **settings)


def pieces(run):
    return {table.name: len(table.shards) for table in run.plans[-1].tables}


def said(*arguments):
    return " ".join(cli("replan", *arguments).split())


def test_a_table_under_row_wise_adagrad_is_cut_only_for_a_fresh_start():
    before = case("resumed")
    [finding] = [one for one in before.findings if one.code == "imbalance"]
    assert "--fresh" in finding.advice and "ParameterConstraints" not in finding.advice
    text = said(before.path, "--save=safe.json")
    assert "With --fresh the planner cuts hot and reaches a balance of 1.0" in text
    assert "checkpoints load under this plan" in text
    assert pieces(case("resumed", constraints="safe.json"))["hot"] == 1
    assert "checkpoints do not load" in said(before.path, "--fresh", "--save=fresh.json")
    with pytest.raises(RuntimeError, match="Size mismatch"):
        case("resumed", constraints="fresh.json")


def test_a_table_under_adagrad_is_cut_and_resumes_on_more_ranks():
    before = case("resumed", "adagrad")
    assert cli_json("replan", before.path, "--world-size=3", "--save=more.json")["advice"] == []
    after = case("resumed", "adagrad", ranks=3, constraints="more.json")
    assert pieces(after)["hot"] > 1


def test_files_of_each_rank_keep_the_plan_as_it_is():
    before = case("resumed_per_rank")
    [advice] = cli_json("replan", before.path, "--save=same.json")["advice"]
    assert advice["summary"].startswith("With --fresh")
    after = case("resumed_per_rank", constraints="same.json")
    assert cli_json("diff", before.path, after.path)["tables"] == []
    with pytest.raises(RunError, match="a separate file for each of 2 ranks"):
        cli("replan", before.path, "--world-size=3", "--save=more.json")
    assert not Path("more.json").exists()


def test_files_too_small_for_the_tables_hold_no_advice_back():
    assert "The plan cuts hot" in said(case("saves_no_tables").path, "--observed")

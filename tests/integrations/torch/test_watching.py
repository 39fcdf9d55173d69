"""Watched tensors, regrouping, and that neither changes a model."""

import copy
import io
import pickle
import runpy
import sys
from pathlib import Path

import pytest
import torch
from launching import JOBS, cli, cli_json, forked, messages, python, script
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint
from torchrec import KeyedTensor
from torchrec.fx import symbolic_trace
from torchrec.modules.regroup import KTRegroupAsDict
from versions import needs

import distlog
from distlog.testing import run_ranks

pytestmark = pytest.mark.slow


class Regrouping(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.regroup = KTRegroupAsDict([["a", "c"], ["b"]], ["ac", "b"])
        self.top = nn.Sequential(nn.Linear(6, 4), nn.ReLU(inplace=True), nn.Linear(4, 1))

    def forward(self, x: torch.Tensor, y: torch.Tensor):
        inputs = [KeyedTensor(["a", "b"], [2, 3], x), KeyedTensor(["c"], [4], y)]
        return self.top(self.regroup(inputs)["ac"])


INPUTS = (torch.arange(10.0).view(2, 5), torch.ones(2, 4))


def train(steps=3, nudge_at=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    trained = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        if step == nudge_at:
            model[2].bias.data += 0.5
        trained(torch.full((2, 4), step + 1.0)).sum().backward()
        optimizer.step()


def test_sharded_outputs_and_gradients_are_summarised_per_key():
    run = forked(JOBS / "click_model.py", "--steps=3", watch="user,top.*")
    seen = {t.label: t for t in run.tensors(rank=1, step=2)}
    names = ["user[user_id]", "user[country]", "top.0", "top.1", "top.2"]
    assert set(seen) == {*names, *(f"{name} grad" for name in names)}
    assert seen["user[country] grad"].shape == [64, 16]
    assert seen["top.1"].min == 0 < seen["top.1"].zeros  # a ReLU
    assert max(map(len, cli("tensors", run.path).splitlines())) <= 100


@pytest.mark.parametrize("job", ["click_model.py", "pruned_model.py"])
def test_watching_everything_leaves_the_weights_bit_identical(job):
    def print_a_weight(optimizer, *_):
        if isinstance(optimizer, torch.optim.Adam):
            print([parameter.tolist() for parameter in optimizer.param_groups[0]["params"][-2:]])

    def train_and_print():
        sys.argv = [job, "--steps=12"]
        register_optimizer_step_post_hook(print_a_weight)
        runpy.run_path(str(JOBS / job), run_name="__main__")

    plain = run_ranks(train_and_print, 2)
    watched = run_ranks(train_and_print, 2, watch="*", watch_every=1, watch_keep="20MB")
    weights = [[m for m in messages(run, rank=0) if m.startswith("[[")] for run in (plain, watched)]
    assert len(weights[0]) >= 12
    assert weights[0] == weights[1]


def test_kept_tensors_load_and_stop_at_the_cap():
    def job():
        model = nn.Sequential(nn.Identity())
        distlog.watch(model, "0", every=1)
        for step in range(5):
            distlog.step(step)
            model(torch.full((100,), step, dtype=torch.bfloat16))

    run = run_ranks(job, 1, watch_keep="1000")
    seen = run.tensors()
    assert [bool(t.kept) for t in seen] == [True, True, True, False, False]
    assert torch.equal(seen[2].load(), torch.full((100,), 2, dtype=torch.bfloat16))
    assert "ran out at step 3" in cli("tensors", run.path)


@pytest.mark.parametrize(("keep", "compared"), [(None, "summaries"), ("1MB", "tensors")])
def test_against_names_the_first_step_and_module(keep, compared):
    a, b = (
        run_ranks(lambda at=at: train(nudge_at=at), 2, watch="*", watch_keep=keep)
        for at in (None, 1)
    )
    first = cli_json("tensors", a.path, "--against", b.path)["first"]
    assert (first["step"], first["module"], first["compared"]) == (1, "2", compared)
    assert first["absolute"] == pytest.approx(0.5, rel=1e-5)
    assert cli_json("tensors", a.path, "--against", a.path)["first"] is None


def test_unmatched_patterns_and_compiled_modules_are_reported():
    def job():
        torch.compile(DistributedDataParallel(Regrouping()), backend="eager")(*INPUTS)

    gaps = " ".join(cli_json("tensors", run_ranks(job, 1, watch="top.1,nope*").path)["gaps"])
    assert "'nope*' matches no module" in gaps
    assert "compiled code or were not called: top.1." in gaps


def test_watch_takes_a_list_of_patterns_and_survives_a_bad_interval(capfd):
    def job():
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Tanh())
        distlog.watch(model, every="10")
        distlog.watch(model, ["1", "2"])
        model(torch.ones(2))

    assert [t.label for t in run_ranks(job, 1).tensors()] == ["1", "2"]
    assert "watch() is ignored" in capfd.readouterr().err


def test_a_checkpoints_second_forward_is_not_summarised():
    def job():
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        distlog.watch(model, "1")
        checkpoint(model, torch.ones(2), use_reentrant=False).sum().backward()

    assert [t.label for t in run_ranks(job, 1).tensors()] == ["1", "1 grad"]


def test_regroup_is_recorded_with_its_layout():
    [regroup] = cli_json("tensors", forked(JOBS / "click_model.py", "--steps=2").path)["regroups"]
    assert regroup == {
        "module": "regroup",
        "groups": {"ids": ["user_id", "item_id"], "context": ["country", "category"]},
        "widths": {"ids": 32, "context": 32},
        "inputs": [[["user_id", 16], ["country", 16]], [["item_id", 16], ["category", 16]]],
        "fused": True,
    }


def test_regroup_fallback_is_told_from_the_fused_path():
    def job():
        KTRegroupAsDict([["a"]], ["a"])([KeyedTensor(["a"], [2], torch.ones(2, 3), key_dim=0)])

    assert cli_json("tensors", run_ranks(job, 1).path)["regroups"][0]["fused"] is False


def graphs(model):
    compiled = []
    backend = lambda graph, _: compiled.append([n.op for n in graph.graph.nodes]) or graph  # noqa: E731
    model(*INPUTS)
    torch.compile(model, backend=backend, fullgraph=True)(*INPUTS)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    torch.compiler.reset()
    torch.compile(DistributedDataParallel(model), backend=backend)(*INPUTS).sum().backward()
    exported = torch.export.export(model, INPUTS)
    return {
        "fx": symbolic_trace(model).code,
        "compile": compiled,
        "export": [str(node.target) for node in exported.graph.nodes],
    }


def test_graphs_are_the_same_with_distlog_on_and_off():
    source = f"""
        import json, sys
        sys.path.insert(0, {str(JOBS.parent)!r})
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import distlog, test_watching as tests
        model = tests.Regrouping()
        distlog.watch(model)
        print(json.dumps(tests.graphs(model)))
    """
    on, off = python(script(source)), python("job.py", DISTLOG=None)
    assert on.wait().stdout == off.wait().stdout
    assert "call_function" in on.stdout
    assert distlog.load().tensors("top.0")


@pytest.mark.parametrize(
    "transform",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        pytest.param(
            lambda model: torch.jit.load(io.BytesIO(torch.jit.script(model).save_to_buffer())),
            marks=needs("torchrec", "1.7", "scripting KTRegroupAsDict"),
        ),
    ],
    ids=["deepcopy", "pickle", "torchscript"],
)
def test_an_observed_model_can_be_copied(transform):
    def job():
        model = Regrouping()
        distlog.watch(model)
        expected = model(*INPUTS)
        distlog.event("same", value=torch.equal(transform(model)(*INPUTS), expected))

    assert run_ranks(job, 1).events("same")[0].data == {"value": True}

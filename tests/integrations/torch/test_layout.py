"""The layout, and the figures that rest on it, equal what each job knows of itself."""

import functools
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ddp_job import BATCH, DDP, Net, batches, train
from launching import alarms, cli, cli_json
from torch import nn
from versions import FSDP2_ON_CPU

from distlog.testing import run_ranks

CASES = Path(__file__).parents[2] / "jobs" / "parallel_cases.py"
NET_PARAMETERS = 8 * 16 + 16 + 16 + 1
pytestmark = FSDP2_ON_CPU


def run_case(job, ranks=2, **options):
    """`job` is given the names in parallel_cases.py, on each rank."""
    return run_ranks(lambda: job(type("Cases", (), runpy.run_path(str(CASES)))), ranks, **options)


def figures(run):
    shown, perf = cli_json("show", run.path), cli_json("perf", run.path)
    layout = {axis: size for axis, size in shown["layout"].items() if size > 1}
    return layout, shown["parameters"], perf["samples_per_step"], perf["tokens_per_step"]


@functools.lru_cache(1)
def checked(path):
    return cli_json("doctor", path)["checked"]


def outcome(run, code):
    return next(check["outcome"] for check in checked(run.path) if check["code"] == code)


def found(run):
    return [(finding.code, finding.ranks) for finding in alarms(run)]


def mesh(*shape):
    """The names mislead on purpose."""
    names = ("tp", "cp")[: len(shape)]
    return dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)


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
def test_the_figures_are_the_scripts(case, ranks):
    def job(cases):
        with open(f"printed-{dist.get_rank()}", "w") as sys.stdout:
            getattr(cases, case)()
        sys.stdout = sys.__stdout__

    run = run_case(job, ranks)
    truth = json.loads(Path("printed-0").read_text().removeprefix("TRUTH"))
    layout = {axis: size for axis, size in truth["layout"].items() if size > 1}
    counts = (truth[name] for name in ("parameters", "samples_per_step", "tokens_per_step"))
    assert figures(run) == (layout, *counts)
    assert cli_json("perf", run.path)["tokens_seen"] == truth["steps"] * truth["tokens_per_step"]
    assert found(run) == []
    codes = ("replica_drift", "repeated_data", "not_learning", "input_mismatch")
    assert {code: outcome(run, code) for code in codes} == dict.fromkeys(codes, "clear")


def test_a_model_with_no_wrapper_is_found_by_its_weights():
    run = run_ranks(lambda: train(Net()), 1)
    assert figures(run) == ({}, NET_PARAMETERS, BATCH, None)
    assert f"{NET_PARAMETERS} parameters" in cli("show", run.path)


def test_ranks_that_nothing_explains_are_an_unknown_axis():
    run = run_ranks(lambda: train(Net()), 2)
    assert figures(run) == ({"unknown": 2}, None, None, None)
    assert (found(run), outcome(run, "input_mismatch")) == ([], "unknown")


def test_whole_copies_that_are_averaged_by_hand_still_have_their_figures():
    def job():
        model = Net()
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(lambda weight: dist.all_reduce(weight.grad))
        train(model, lr=1e-3)

    assert figures(run_ranks(job, 2)) == ({"unknown": 2}, NET_PARAMETERS, 2 * BATCH, None)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp_1(use_orig_params):
    def job():
        wrapper, net = torch.distributed.fsdp.FullyShardedDataParallel, Net()
        options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        net.head = wrapper(net.head, **options)
        train(wrapper(net, **options))

    run = run_ranks(job, 2)
    assert figures(run) == ({"data": 2}, NET_PARAMETERS, 2 * BATCH, None)
    assert (found(run), outcome(run, "not_learning")) == ([], "clear")


def split_sequences(cases, share):
    from torch.distributed.tensor.experimental import context_parallel

    whole = mesh(2)
    model = cases.sharded(cases.Language(), whole)

    def data(index):
        parts = list(cases.text(index, share))
        with context_parallel(whole, buffers=parts, buffer_seq_dims=[1, 1]):
            return [part.clone() for part in parts]

    cases.train(model, data, steps=12)


def test_context_parallel_ranks_share_their_samples_and_divide_the_tokens():
    run = run_case(lambda cases: split_sequences(cases, 0))
    assert figures(run) == ({"context": 2}, 2722, 8, 96)
    assert (found(run), outcome(run, "input_mismatch")) == ([], "clear")


def test_context_parallel_ranks_with_different_batches():
    run = run_case(lambda cases: split_sequences(cases, dist.get_rank()))
    assert found(run) == [("input_mismatch", [0, 1])]


def test_tensor_parallel_ranks_with_different_batches():
    assert found(run_case(lambda cases: cases.inputs_differ()))[0] == ("input_mismatch", [0, 1])


def test_a_layer_that_gathers_the_batch_may_be_given_different_ones():
    def job(cases):
        from torch.distributed.tensor import Shard, parallel

        by_sample = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
        plan = {"0": parallel.ColwiseParallel(**by_sample)}
        model = nn.Sequential(nn.Embedding(cases.WORDS, cases.WORDS))
        cases.train(parallel.parallelize_module(model, mesh(2), plan), steps=12)

    run = run_case(job)
    assert (found(run), outcome(run, "input_mismatch")) == ([], "unknown")


def test_ranks_that_each_bring_their_own_rows_add_up():
    def layers():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 1), nn.Flatten(0))

    def job():
        from torch.distributed.tensor import Shard, parallel

        plan = {
            "0": parallel.ColwiseParallel(input_layouts=Shard(0)),
            "2": parallel.RowwiseParallel(output_layouts=Shard(0)),
        }
        train(parallel.parallelize_module(layers(), mesh(2), plan), batches(12))

    run = run_ranks(job, 2)
    assert cli_json("perf", run.path)["samples_per_step"] == 2 * BATCH
    firsts = [next(batches(part=rank)) for rank in range(2)]
    minimised = sum(nn.functional.mse_loss(layers()(x), y).item() for x, y in firsts)
    series = [one for one in cli_json("metrics", run.path)["series"] if one["name"] == "loss"]
    assert sum(one["points"][0][1] for one in series) / 2 == pytest.approx(minimised)


def test_tensor_parallel_ranks_that_were_seeded_differently():
    def job(cases):
        model = cases.Language()
        model.head.bias.data += dist.get_rank()
        cases.train(cases.split(model), lambda index: cases.text(index, 0), steps=12)

    assert found(run_case(job)) == [("replica_drift", [0, 1])]


def test_hsdp_compares_the_ranks_that_hold_the_same_shard():
    def job(cases):
        model = cases.sharded(cases.Language(), mesh(2, 2))

        def nudge(step):
            if (dist.get_rank(), step) == (3, 5):
                model.head.bias.data.to_local().add_(1)

        cases.train(model, before_step=nudge, steps=12)

    run = run_case(job, 4)
    assert (figures(run)[0], found(run)) == ({"data": 4}, [("replica_drift", [1, 3])])


def test_data_parallel_ranks_of_two_dimensions_with_the_same_batches():
    def job(cases):
        grid = mesh(2, 2)
        model = cases.sharded(cases.split(cases.Language(), grid["cp"]), grid["tp"])
        cases.train(model, lambda index: cases.text(index, 0), steps=12)

    assert found(run_case(job, 4)) == [("repeated_data", [0, 1, 2, 3])]


@pytest.mark.parametrize(("seeds", "expected"), [((1, 1), []), ((1, 2), [[0, 1]])])
def test_buffers_should_start_equal_and_running_statistics_may_part(seeds, expected):
    def job(rank):
        net = Net(norm=True)
        torch.manual_seed(seeds[rank])
        net.register_buffer("projection", torch.randn(8))
        train(DDP(net, broadcast_buffers=False))

    findings = alarms(run_ranks(job, 2))
    assert [finding.ranks for finding in findings] == expected
    assert all("from the start, in projection." in finding.summary for finding in findings)


@pytest.mark.parametrize(("lr", "expected"), [(0.01, []), (1e-30, [("not_learning", [0, 1])])])
def test_an_empty_shard_is_not_a_weight_that_stands_still(lr, expected):
    def job():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 1), nn.Flatten(0))  # one row, which rank 0 holds
        model.append(nn.Unflatten(0, (-1, 1))).append(nn.Linear(1, 2)).append(nn.AvgPool1d(2))
        model.append(nn.Flatten(0))
        train(torch.distributed.fsdp.fully_shard(model, mesh=mesh(2)), batches(30), lr=lr)

    assert found(run_ranks(job, 2)) == expected


def test_each_axis_has_its_groups_and_its_bytes():
    def job(cases):
        grid = mesh(2, 2)
        model = cases.split(cases.Language(), grid["cp"])
        model.head = DDP(model.head, process_group=grid["tp"].get_group())
        cases.train(model, lambda index: cases.text(index, dist.get_rank() // 2), steps=8)

    run = run_case(job, 4)
    groups = cli_json("collectives", run.path)["groups"]
    named = {tuple(group["ranks"]): group["axis"] for group in groups if len(group["ranks"]) == 2}
    assert named == {(0, 1): "tensor", (2, 3): "tensor", (0, 2): "data", (1, 3): "data"}
    costs = {cost["axis"]: cost for cost in cli_json("perf", run.path)["axes"]}
    # The head's gradients; one all_reduce of the activations forward, and one backward.
    sent = {"data": (16 * 50 + 50) * 4, "tensor": 2 * 8 * 12 * 16 * 4}
    assert {axis: costs[axis]["bytes_per_step"] for axis in sent} == sent
    assert all(0 < costs[axis]["share_of_step"] < 1 for axis in sent)


def test_a_pipeline_has_a_bubble_and_its_shape_inference_is_no_batch():
    def job(cases):
        torch.use_deterministic_algorithms(True)  # this fills uninitialised memory with NaN
        cases.healthy_pipeline()

    run = run_case(job)
    assert alarms(run) == []
    assert 0 < cli_json("perf", run.path)["pipeline_bubble"] < 1
    assert "bubble" in cli("perf", run.path) and "pipeline axis" in cli("collectives", run.path)


@pytest.mark.parametrize("compiles_a_function", [False, True])
def test_a_model_that_is_found_late_is_not_compiled_again(compiles_a_function):
    def job():
        from torch._dynamo.testing import CompileCounter

        counter, net = CompileCounter(), Net()
        target = (lambda x: net(x)) if compiles_a_function else net
        compiled = torch.compile(target, backend=counter, fullgraph=True)
        train(compiled, batches(4), torch.optim.SGD(net.parameters(), lr=0.01))
        assert counter.frame_count == 1

    assert cli_json("show", run_ranks(job, 1).path)["parameters"] == NET_PARAMETERS


class Experts(Net):
    def __init__(self, unused):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.unused, self.calls = unused, 0

    def forward(self, x):
        unused, self.calls = self.unused if self.calls == 4 else None, self.calls + 1
        used = [expert for number, expert in enumerate(self.experts) if number != unused]
        return super().forward(sum(expert(x) for expert in used))


@pytest.mark.parametrize(("unused", "ranks"), [((None, 2), [1]), ((2, 1), [0, 1]), ((2, 2), None)])
def test_the_parameters_that_a_rank_gives_fsdp_no_gradient_for(unused, ranks):
    def job(rank):
        train(torch.distributed.fsdp.fully_shard(Experts(unused[rank]), mesh=mesh(2)), batches(8))

    findings = alarms(run_ranks(job, 2, check=False))
    assert [(f.code, f.ranks, f.step) for f in findings[:1]] == (
        [("collective_mismatch", ranks, 4)] if ranks else []
    )
    assert all("experts.2.bias and experts.2.weight" in f.summary for f in findings[:1])

"""Kernels and all-to-alls are timed in real jobs. A sleep gives each time a lower bound."""

import time
from types import SimpleNamespace

import pytest
import torch
from launching import cli, cli_json
from small_model import BATCH, CPU, KEYS, ROWS, Model, placed, planned
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as by_hand
from versions import needs

from distlog.integrations.torchrec import lookup_times, spans
from distlog.testing import run_ranks

pytestmark = pytest.mark.slow
SLEEP_MS = 30


def features():
    ids = torch.randint(ROWS, (BATCH * len(KEYS),))
    return KeyedJaggedTensor(KEYS, ids, lengths=torch.ones_like(ids))


def kernels(model):
    return [kernel for module in model.modules() for kernel in lookup_times._kernels(module)]


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        time.sleep(SLEEP_MS / 1000)
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(2 * SLEEP_MS / 1000)
        return gradient


@pytest.mark.every_torch
def test_a_kernel_is_timed_forward_and_backward_and_evaluation_is_not():
    def job():
        model = Model()
        ranks = {"a": 0, "b": 1, "c": 1, "d": 1}
        plan = placed(model, **{name: by_hand.table_wise(rank=r) for name, r in ranks.items()})
        model = DistributedModelParallel(model, device=CPU, plan=plan)
        if torch.distributed.get_rank() == 0:
            [kernel] = kernels(model)
            kernel.emb_module.register_forward_hook(lambda module, given, out: Slow.apply(out))
        for _ in range(6):
            model(features()).backward()
        with torch.no_grad():
            for _ in range(4):
                model(features())

    run = run_ranks(job, 2, disable="process.cpu_waits")  # so that the clock is the sleep's
    assert max(event.step for event in run.events("torchrec.lookup_times")) <= 5
    plan = cli_json("plan", run.path)
    slow, other = (rank["measured_terms_ms"] for rank in plan["ranks"])
    assert slow["fwd_compute"] >= SLEEP_MS and slow["bwd_compute"] >= 2 * SLEEP_MS
    assert len(other) == 5 and all(ms > 0 for ms in other.values())
    tables = {table["name"]: table for table in plan["tables"]}
    assert [name for name in tables if not tables[name]["is_apportioned"]] == ["a"]
    assert tables["a"]["shards"][0]["lookup_ms"] == slow["fwd_compute"] + slow["bwd_compute"]
    assert "Milliseconds a step, measured by the host's clock" in cli("plan", run.path)


def test_a_wait_for_a_cpu_is_no_part_of_a_span(monkeypatch):
    delays = SimpleNamespace(read_cpu_wait=iter([7.0, 7.09]).__next__)
    recorder = SimpleNamespace(timeline=SimpleNamespace(delays=delays))
    monkeypatch.setattr(spans, "active", lambda: recorder)
    monkeypatch.setattr(spans, "perf_counter", iter([100.0, 100.1]).__next__)
    step = spans.Spans()
    step.stop("lookup", step.start(CPU))
    assert step.ms["lookup"] == pytest.approx(10)


@pytest.mark.every_torch
@pytest.mark.parametrize(
    "sequence", [False, pytest.param(True, marks=needs("torchrec", "1.3", "this plan on CPU"))]
)
def test_the_timed_node_is_the_one_in_which_the_fused_optimizer_changes_the_weights(sequence):
    def job():
        model = Model(sequence)
        model, seen = DistributedModelParallel(model, device=CPU, plan=planned(model, 1)), []
        [kernel] = kernels(model)

        def look(*gradients):
            seen.append(kernel.emb_module.split_embedding_weights()[0].clone())

        def watch(module, given, output):
            node = lookup_times._kernel_node(output)
            node.register_prehook(look)
            node.register_hook(look)

        kernel.register_forward_hook(watch)
        model(features()).backward()
        assert not torch.equal(*seen)

    run_ranks(job, 1)

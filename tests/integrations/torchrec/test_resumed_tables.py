"""Tables, their fused optimizers and ITEP's and ZCH's state, across a change of plan."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from resumed_runs import audit
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as by_hand
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.itep_embeddingbag import ITEPEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection
from torchrec.modules.itep_modules import GenericITEPModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from distlog.testing import install_itep_cpu_ops, run_ranks

CPU = torch.device("cpu")


def build(kind):
    config = EmbeddingBagConfig(200, 16, "t", feature_names=["f"])
    tables = EmbeddingBagCollection([config], device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 0.1})
    if kind == "itep":
        install_itep_cpu_ops()
        pruning = GenericITEPModule({"t": 400}, pruning_interval=2)
        return ITEPEmbeddingBagCollection(tables, pruning), ITEPEmbeddingBagCollectionSharder()
    if kind == "zch":
        zch = mc_modules.MCHManagedCollisionModule(200, CPU, mc_modules.LFU_EvictionPolicy(), 1)
        slots = mc_modules.ManagedCollisionCollection({"t": zch}, [config])
        module = ManagedCollisionEmbeddingBagCollection(tables, slots)
        return module, ManagedCollisionEmbeddingBagCollectionSharder()
    return tables, EmbeddingBagCollectionSharder()


def job(kind, choice, loads=None):
    """`loads` says which keys of the checkpoint a resumed job loads."""

    def run():
        module, sharder = build(kind)
        plan = by_hand.construct_module_sharding_plan(
            module, {"t": choice}, sharder=sharder, device_type="cpu"
        )
        model = DistributedModelParallel(
            module, device=CPU, plan=ShardingPlan({"": plan}), sharders=[sharder]
        )

        def state():
            return model.state_dict() | {"fused": model.fused_optimizer.state_dict(), "step": 0}

        if loads:
            dcp.load({k: v for k, v in state().items() if loads(k)}, checkpoint_id="last")
        random = torch.Generator().manual_seed(dist.get_rank() + 10 * bool(loads))
        for _ in range(6):
            ids = torch.randint(200, (64,), generator=random)
            output = model(KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids)))
            (output[0] if kind == "zch" else output).values().square().sum().backward()
        if not loads:
            dcp.save(state(), checkpoint_id="last")

    return run


def test_a_table_and_its_moments_are_compared_under_another_plan():
    run_ranks(job("plain", by_hand.row_wise()), 2)
    by_columns = job("plain", by_hand.column_wise(ranks=[1, 0]), lambda key: True)
    assert audit(run_ranks(by_columns, 2)).startswith("clear: the load restored 1 weight and 1")
    text = audit(run_ranks(job("plain", by_hand.table_wise(0), lambda key: key != "fused"), 1))
    assert "state starts afresh" in text and "t had moments" in text


@pytest.mark.parametrize(("kind", "ranks", "left_out"), [("itep", 1, "_itp_"), ("zch", 2, "_mch_")])
def test_the_rows_that_ids_were_given_must_carry_on(kind, ranks, left_out):
    choice = by_hand.table_wise(0) if kind == "itep" else by_hand.row_wise()
    run_ranks(job(kind, choice), ranks)
    assert " buffers and " in audit(run_ranks(job(kind, choice, lambda key: True), ranks))
    text = audit(run_ranks(job(kind, choice, lambda key: left_out not in key), ranks))
    assert "did not restore" in text and " buffers: " in text and left_out in text
    if ranks > 1:  # its shards have another size in another world
        assert audit(run_ranks(job(kind, choice, lambda key: True), 1)).startswith("clear")
        assert "_mch_counts" in audit(run_ranks(job(kind, choice, lambda k: left_out not in k), 1))

"""A library's planner: its own enumerator, a proposer with state, and tables that share a name."""

import json
from pathlib import Path

import pytest
import torch
from launching import alarms, cli, cli_json
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
)
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology, enumerators
from torchrec.distributed.planner.proposers import GreedyProposer

from distlog.analysis.plans import current_plan
from distlog.analysis.plans.labels import labels
from distlog.analysis.record import Record
from distlog.replan.request import Changes, wanted_call
from distlog.testing import run_ranks


class EmbeddingEnumerator(enumerators.EmbeddingEnumerator):
    """It has TorchRec's name, and takes the pooling of `tags` from no constraint."""

    def populate_estimates(self, options):
        for option in options:
            if option.name == "tags":
                option.input_lengths = [1.0]
        super().populate_estimates(options)


class OnlyOnce(GreedyProposer):
    """Like TorchRec's DynamicProgrammingProposer, it is spent after one `plan()` call."""

    loads = 0

    def load(self, *args, **kwargs):
        self.loads += 1
        super().load(*args, **kwargs)

    def propose(self):
        return super().propose() if self.loads == 1 else None


def plan():
    meta, topology = torch.device("meta"), Topology(world_size=2, compute_device="cpu")
    bags = [EmbeddingBagConfig(9000, 16, name, feature_names=[name]) for name in ("item", "tags")]
    clicks = [EmbeddingConfig(9000, 16, "item", feature_names=["target", "clicks"])]
    parts = {
        "bags": EmbeddingBagCollection(bags, device=meta),
        "sequences": EmbeddingCollection(clicks, device=meta),
    }
    model = torch.nn.ModuleDict({"group": torch.nn.ModuleDict(parts)})
    enumerator = EmbeddingEnumerator(topology, batch_size=512)
    planner = EmbeddingShardingPlanner(topology, enumerator=enumerator, proposer=OnlyOnce())
    planner.plan(model, [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()])


@pytest.mark.slow
def test_such_a_planner_takes_a_file_and_what_it_ignores_is_reported():
    tables = {"item": {"pooling_factors": [1, 30]}, "tags": {"pooling_factors": [40]}}
    Path("given.json").write_text(json.dumps({"tables": tables}))
    before, after = run_ranks(plan, 1), run_ranks(plan, 1, constraints="given.json")
    assumed = {(t.module, t.name): t.assumed_ids_per_sample for t in after.plans[-1].tables}
    assert (assumed["group.sequences", "item"], assumed["group.bags", "tags"]) == (31, 1)
    [finding] = alarms(after)
    assert (finding.code, finding.tables) == ("unused_constraint", ["tags"])

    inputs = {change["name"] for change in cli_json("diff", before.path, after.path)["inputs"]}
    assert inputs == {"constraints.item.pooling_factors", "constraints.tags.pooling_factors"}
    first_words = {line.partition(" ")[0] for line in cli("plan", after.path).splitlines()}
    assert {"bags.item", "sequences.item", "tags"} <= first_words
    [answer] = cli_json("plan", after.path, "--why=sequences.item")["tables"]
    assert answer["module"] == "group.sequences" and "DISTLOG_CONSTRAINTS" in answer["removed"][-1]
    assert "Replaced the enumerator EmbeddingEnumerator" in cli("replan", before.path)

    sourced = current_plan(Record(Path(after.path)))
    sourced.plan.measured_batch_size = 512
    for table in sourced.plan.tables:
        ids = 50 if table.module == "group.sequences" else 2
        table.ids_per_sample = dict.fromkeys(table.features, ids)
        table.shards[0].lookups = ids * 1024
    wanted = wanted_call(sourced, Changes(observed=True))
    assert wanted.constraints == {"item": {"pooling_factors": [50, 50]}}


def test_a_name_that_repeats_gets_as_much_of_its_path_as_tells_it_apart():
    keys = [("m.bags", "a"), ("m.by_width.16", "a"), ("m.bags", "b"), ("x.t", "c"), ("y.t", "c")]
    assert list(labels(keys).values()) == ["bags.a", "by_width.16.a", "b", "x.t.c", "y.t.c"]

"""DISTLOG_IDS on real sharded modules, against exact counts."""

import collections

import numpy as np
import pytest
import torch
from exact_ids import lru_miss_rate, rows_for_99_percent
from launching import JOBS, cli, cli_json, forked
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as by_hand
from torchrec.distributed.types import ShardingPlan
from versions import ROW_WISE_ITEP

from distlog.testing import run_ranks

pytestmark = pytest.mark.slow
ROWS, STEPS, BATCH = 100_000, 70, 1000
FEATURES = {"whole": ["a", "b"], "columns": ["c"], "rows": ["d"], "copied": ["e"], "shared": ["a"]}
KEYS = list("abcde")


def ids_of(rank, step, key):
    random = np.random.default_rng([rank, step, ord(key)])
    return (random.zipf(1.1, BATCH) % ROWS * 7919 + ord(key)) % ROWS


def job(rank):
    tables = [EmbeddingBagConfig(ROWS, 16, name, feature_names=f) for name, f in FEATURES.items()]
    model = torch.nn.ModuleDict(
        {"bags": EmbeddingBagCollection(tables, device=torch.device("meta"))}
    )
    choices = {
        "whole": by_hand.table_wise(rank=1),
        "columns": by_hand.column_wise(ranks=[1, 0, 1, 0]),
        "rows": by_hand.row_wise(),
        "copied": by_hand.data_parallel(),
        "shared": by_hand.table_wise(rank=1),
    }
    plan = by_hand.construct_module_sharding_plan(model["bags"], choices, device_type="cpu")
    plan = ShardingPlan({"bags": plan})
    bags = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan).module["bags"]
    for step in range(STEPS):
        ids = torch.from_numpy(np.concatenate([ids_of(rank, step, key) for key in KEYS]))
        with torch.inference_mode(step < 20):
            bags(KeyedJaggedTensor(KEYS, ids, lengths=torch.ones_like(ids))).values()


@pytest.mark.every_torch
def test_each_sharding_type_counts_every_id_once():
    run = run_ranks(job, 2, ids="1")
    tables = {table["name"]: table for table in cli_json("ids", run.path)["tables"]}
    assert tables.keys() == FEATURES.keys()
    for name, table in tables.items():
        parts = [ids_of(r, s, key) for s in range(STEPS) for key in FEATURES[name] for r in (0, 1)]
        ids = np.concatenate(parts).tolist()
        assert (table["rows"], table["lookups"]) == (ROWS, len(ids))
        assert table["distinct_ids"] == pytest.approx(len(set(ids)), rel=0.05)
        for id_, share in table["hot_ids"][:2]:
            assert share == pytest.approx(collections.Counter(ids)[id_] / len(ids), abs=0.01)
            assert share > 0.02
        assert table["rows_for_99_percent"] == pytest.approx(rows_for_99_percent(ids), rel=0.05)
        if name != "copied":  # whose ranks each have a cache, for their own ids
            for rows, rate in [point for point in table["miss_rate"] if point[0] > 2000][::5]:
                assert rate == pytest.approx(lru_miss_rate(ids, rows), abs=0.03), (name, rows)
        if name == "rows":
            in_first = np.mean(np.array(ids) < ROWS // 2)
            assert [s["share"] for s in table["shards"]] == pytest.approx([in_first, 1 - in_first])
            assert sum(table["row_blocks"][:64]) == pytest.approx(in_first, abs=0.02)
    assert run.sql("SELECT sum(lookups) AS n FROM ids") == [{"n": 6 * 2 * STEPS * BATCH}]
    assert max(map(len, cli("ids", run.path, "--table=rows").splitlines())) <= 100


def test_far_too_many_rows_are_a_note_and_training_is_the_same(capfd):
    def losses():
        return sorted(line.partition(",")[0] for line in capfd.readouterr().out.splitlines())

    off, expected = forked(JOBS / "table_cases.py", "wrong_sizes"), losses()
    run = forked(JOBS / "table_cases.py", "wrong_sizes", ids="t_*")
    assert losses() == expected
    [finding] = [finding for finding in run.findings if finding.code == "table_size"]
    assert (finding.severity, finding.tables) == ("note", ["t_a"])
    assert "1,000,000, for 50 distinct ids" in finding.summary
    checked = {check["code"]: check for check in cli_json("doctor", off.path)["checked"]}
    assert checked["table_size"]["outcome"] == "unknown"


def test_a_short_run_says_nothing_of_a_tables_size_and_patterns_pick_tables():
    run = forked(JOBS / "table_cases.py", "healthy", ids="t_b")
    assert run.findings == []
    assert [table["name"] for table in cli_json("ids", run.path)["tables"]] == ["t_b"]


def test_a_zch_table_is_sized_by_its_raw_ids():
    run = forked(JOBS / "table_cases.py", "one_full_shard", ids="1")
    [table] = cli_json("ids", run.path)["tables"]
    assert table["hot_ids"][0][0] == 10**9 + 7919
    assert [shard["share"] for shard in table["shards"]] == [1]
    assert "too few rows" in next(f for f in run.findings if f.code == "table_size").summary


@ROW_WISE_ITEP
def test_an_itep_table_has_the_same_logical_ids_however_it_is_sharded():
    def hottest(sharding):
        run = forked(JOBS / "pruned_model.py", f"--sharding={sharding}", "--steps=10", ids="1")
        tables = cli_json("ids", run.path)["tables"]
        return [n for t in tables for n in (*t["hot_ids"][0], *t["row_blocks"])]

    assert hottest("mixed") == pytest.approx(hottest("table_wise"), abs=0.005)

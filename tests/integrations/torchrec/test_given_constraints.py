"""DISTLOG_CONSTRAINTS, with files as people write them."""

import json
from pathlib import Path

import pytest
from launching import JOBS, alarms, python, script, told
from small_model import Model, placed, planned, train
from torchrec.distributed import sharding_plan as by_hand
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

from distlog.integrations.torchrec import constraints_file
from distlog.testing import run_ranks

SPLIT = {"sharding_types": ["column_wise"], "min_partition": 8}


def saved(override=False, **tables):
    Path("given.json").write_text(json.dumps({"override": override, "tables": tables}, indent=2))
    return "given.json"


def plan_with(path, **constraints):
    return run_ranks(lambda: planned(Model(), **constraints), 2, check=False, constraints=path)


def shapes(run):
    return {table.name: (table.sharding_type, len(table.shards)) for table in run.plans[-1].tables}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_an_editor_on_windows_says_the_same(encoding):
    clean = constraints_file.read(saved(größe=SPLIT))
    text = Path("given.json").read_text().replace("\\u00f6", "ö")
    Path("given.json").write_text(text, encoding=encoding, newline="\r\n")
    assert constraints_file.read("given.json") == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not JSON"),
        ('{"tables": {"a": {},}}', "line 1 column 2"),
        ("constraints = {}", "not JSON"),
        ('{"tables": {"a": {}, "a": {}}}', "'a' appears twice"),
        ('{"tables": {"a": {"min_partiton": 8}}}', "'a'.*min_partiton"),
        ('{"tables": {"a": {"pooling_factors": [NaN]}}}', "'a'.*pooling_factors"),
        ('{"tables": {"a": {"pooling_factors": 3}}}', "'a'.*array"),
        ('{"a": {"min_partition": 8}}', "unknown field `a`"),
        ('{"format": 2}', "format"),
        ("[" * 100_000, "recursion"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_with_its_cause(text, cause):
    Path("given.json").write_text(text)
    with pytest.raises(constraints_file.ConstraintsError, match=f"given.json cannot.*{cause}"):
        constraints_file.read("given.json")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        (None, "No such file"),
        ({"a": {"sharding_types": ["columnwise"]}}, "'columnwise' in sharding_types"),
        ({"b": {"pooling_factors": [1, 2]}}, "more pooling_factors"),
    ],
)
def test_a_file_that_cannot_be_used_stops_the_job_at_planning(tables, cause):
    run = plan_with(saved(**tables) if tables else "missing.json")
    assert (run.findings[0].code, run.findings[0].ranks, run.plans) == ("crash", [0], [])
    assert cause in run.findings[0].summary


@pytest.mark.slow
def test_what_the_script_requires_stays_unless_the_file_overrides_it():
    run = plan_with(saved(a=SPLIT | {"pooling_factors": [7, 2]}))
    assert shapes(run)["a"] == ("table_wise", 1)
    assert run.plans[-1].tables[0].assumed_ids_per_sample == 9
    [note] = run.findings
    assert "a's sharding_types: the script requires ['table_wise']" in told(note)
    assert shapes(plan_with(saved(override=True, a=SPLIT)))["a"] == ("column_wise", 2)


@pytest.mark.slow
def test_no_file_moves_a_table_to_or_from_data_parallel():
    replicated = {"sharding_types": ["data_parallel"], "compute_kernels": ["dense"]}
    path = saved(override=True, a=replicated, b=SPLIT | {"compute_kernels": ["fused"]})
    run = plan_with(path, b=ParameterConstraints(**replicated))
    assert (shapes(run)["a"], shapes(run)["b"]) == (("table_wise", 1), ("data_parallel", 2))
    assert run.findings[0].tables == ["a", "b"]


@pytest.mark.slow
def test_an_unknown_table_is_reported(capfd):
    [finding] = alarms(plan_with(saved(aa=SPLIT)))
    assert finding.code == "unused_constraint" and "aa" in finding.summary
    assert "The model has no table 'aa'; did you mean a?" in capfd.readouterr().err


@pytest.mark.slow
def test_the_scripts_planner_and_constraints_are_as_they_were_afterwards():
    def job():
        own, calls = {"a": ParameterConstraints()}, []
        planner = EmbeddingShardingPlanner(
            Topology(world_size=2, compute_device="cpu"),
            constraints=own,
            callbacks=[lambda plan: calls.append(plan) or plan],
        )
        planner.collective_plan(Model())
        assert own == {"a": ParameterConstraints()} and planner._constraints is own
        assert len(calls) == 1

    run_ranks(job, 1, constraints=saved(a={"pooling_factors": [9]}))


@pytest.mark.slow
def test_a_file_that_no_planner_got_is_reported(monkeypatch):
    def job():
        model = Model()
        train(model, placed(model, **{name: by_hand.row_wise() for name in "abcd"}))

    monkeypatch.setenv("DISTLOG_CONSTRAINTS", saved(a=SPLIT))
    assert [finding.code for finding in alarms(run_ranks(job, 2))] == ["unused_constraint"]


@pytest.mark.slow
def test_ranks_that_each_plan_for_themselves_still_agree():
    """Each rank is given another hash seed, as torchrun's have."""
    job = script(f"""
        import sys
        sys.path.insert(0, {str(JOBS.parent)!r})
        from small_model import *
        planner = EmbeddingShardingPlanner(Topology(world_size=3, compute_device="cuda"))
        plan = planner.plan(Model(), [by_hand.EmbeddingBagCollectionSharder()])
        print([(own.sharding_type, own.ranks) for own in plan.plan["sparse"].values()])
    """)
    path = saved(b={"pooling_factors": [1]})
    given = [python(job, PYTHONHASHSEED=seed, DISTLOG_CONSTRAINTS=path) for seed in (1, 2, 3)]
    assert {own.wait().stdout for own in given} == {python(job, DISTLOG=None).wait().stdout}

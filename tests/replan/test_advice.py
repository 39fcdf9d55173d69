"""Advice is taken, through DISTLOG_CONSTRAINTS, and has to do what it promised."""

import json
from pathlib import Path

import numpy as np
import pytest
from launching import JOBS, alarms, cli, cli_json, forked, told
from small_model import Model, placed, planned, train
from torchrec.distributed import sharding_plan as by_hand
from torchrec.distributed.planner import ParameterConstraints
from versions import needs

from distlog.analysis.training.ids import table_ids
from distlog.cli.terminal import open_record
from distlog.replan import caches
from distlog.store.layout import RunError
from distlog.testing import run_ranks

pytestmark = pytest.mark.slow
SEQUENCES = needs("torchrec", "1.3", "this plan on CPU")


def case(name, **settings):
    return forked(JOBS / "table_cases.py", name, **settings)


def balance(plan):
    lookups = [rank["lookups"] for rank in plan["ranks"]]
    return max(lookups) * len(lookups) / sum(lookups)


def findings(run):
    """The tests beside this one can really slow a job down, and keep its host busy."""
    return [one for one in run.findings if one.code not in ("slowdown", "uneven_work")]


def take_advice(name, before, *flags):
    promised = balance(cli_json("replan", before.path, "--save=better.json", *flags))
    after = case(name, constraints="better.json")
    assert balance(cli_json("plan", after.path)) == pytest.approx(promised, rel=0.05)
    return promised, after


@pytest.mark.every_torch
def test_a_narrow_table_is_split_with_min_partition(capfd):
    before = case("narrow_table")
    [finding] = findings(before)
    assert (finding.code, finding.tables) == ("imbalance", ["t_a"])
    assert "sharding_types=['column_wise'], min_partition=8" in finding.advice
    promised, after = take_advice("narrow_table", before)
    assert promised == pytest.approx(25 / 22.5) and findings(after) == []
    assert capfd.readouterr().err.count("the planner gets constraints for 1 of its tables") == 1
    gain = cli_json("diff", before.path, after.path)["gain"]
    assert gain["predicted_balance"] == pytest.approx(gain["measured_balance"], abs=0.001)
    assert "1.78 -> 1.11" in cli("diff", before.path, after.path)
    # Advice that was taken is kept, and none is added to it.
    cli("replan", after.path, "--save=again.json")
    first, second = (json.loads(Path(name).read_text()) for name in ("better.json", "again.json"))
    assert first["tables"] == second["tables"]


@SEQUENCES
def test_skew_is_the_cause_and_only_an_override_removes_it():
    before = case("skewed_rows")
    [finding] = [one for one in before.findings if one.code == "imbalance"]
    assert (finding.code, finding.ranks, finding.tables) == ("imbalance", [0], ["t_s"])
    assert "skew: 90% of t_s's ids" in finding.summary
    replanned = cli_json("replan", before.path, "--observed")
    assert balance(replanned) == pytest.approx(55 / 31, rel=0.02)
    [advice] = replanned["advice"]
    assert "sharding_types=['row_wise'] for t_s prevents a better plan" in advice["summary"]
    promised, after = take_advice("skewed_rows", before, "--override")
    assert promised == advice["balance"] == pytest.approx(1) and alarms(after) == []


@SEQUENCES
def test_evenly_used_rows_are_no_skew():
    run = case("even_rows")
    assert alarms(run) == [] and "imbalance" not in [finding.code for finding in run.findings]


def test_later_samples_weigh_as_many_steps_as_they_stand_for():
    before = case("drifting_input")
    [finding] = findings(before)
    assert (finding.code, finding.tables) == ("pooling_mismatch", ["t_a", "t_c"])
    assert "from 1 to 50 ids a sample, beginning between steps 16 and 32" in told(finding)
    tables = {table.name: table for table in before.plans[-1].tables}
    assert tables["t_a"].ids_per_sample["a"] == pytest.approx(48.4, rel=0.01)
    assert tables["t_b"].drift is None
    promised, after = take_advice("drifting_input", before)
    assert promised == pytest.approx(1) and findings(after) == []


@pytest.mark.every_torch
def test_the_planner_inside_distributed_model_parallel_gets_the_file_and_keeps_its_replicas():
    def replicated(run):
        return [t.name for t in run.plans[-1].tables if t.sharding_type == "data_parallel"]

    before = case("default_planner")
    promised, after = take_advice("default_planner", before)
    assert promised < 1.1 and alarms(after) == []
    assert replicated(after) == replicated(before)
    assert len(after.plans) == 1  # the script's own plan, which was made first, is not one


def test_a_constraint_that_leaves_no_option_gets_advice_for_its_kernel():
    def job(**fields):
        return run_ranks(lambda: planned(Model(), b=ParameterConstraints(**fields)), 2, check=False)

    advice = job(sharding_types=["table_wise"], compute_kernels=["dense"]).findings[0].advice
    assert "sharding_types=['data_parallel'], compute_kernels=['dense']" in advice
    assert job(sharding_types=["data_parallel"], compute_kernels=["dense"]).findings == []


def test_saving_is_refused_before_planning_where_the_file_could_not_work():
    def job():
        model = Model()
        train(model, placed(model, **{name: by_hand.table_wise(rank=0) for name in "abcd"}))

    with pytest.raises(RunError, match="no planner made"):
        cli("replan", run_ranks(job, 2).path, "--save=x.json")
    with pytest.raises(RunError, match="no folder"):
        cli("replan", case("healthy").path, "--save=missing/x.json")


def test_uvm_caches_are_sized_from_the_measured_miss_rates():
    run = case("wrong_sizes", ids="1")
    for ids in table_ids(open_record(run.path)):
        statistics = caches.statistics(ids)
        for rows in (10_000, 50_000, 500_000):
            expected = np.interp(rows, *zip(*ids.miss_rate, strict=True))
            assert statistics.expected_miss_rate(rows / ids.rows) == pytest.approx(
                expected, abs=0.01
            )
    # Each table has 61 MiB, so neither fits. The one with 50 ids needs next to no cache.
    printed = cli("replan", run.path, "--observed", "--device=cuda", "--hbm=48MiB")
    assert "The UVM caches are sized from the measured miss rates" in printed
    pasted = {}
    exec(printed.partition("For the script:")[2], pasted)
    sizes = {name: own.cache_params.load_factor for name, own in pasted["constraints"].items()}
    assert sizes["t_a"] < sizes["t_b"] != 0.2

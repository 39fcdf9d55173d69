"""TorchRec's own estimator, given the fitted bandwidths, predicts the times that were measured."""

import json
from pathlib import Path

import pytest
from launching import JOBS, cli, cli_json, forked

from distlog.analysis.plans import current_plan
from distlog.analysis.plans.step_cost import expected_cost
from distlog.cli.terminal import open_record
from distlog.replan.request import Changes
from distlog.replan.search import replan

pytestmark = pytest.mark.slow


def summed(plan, *terms):
    shards = (shard for table in plan.tables for shard in table.shards)
    return sum(shard.estimated_terms_ms[term] for shard in shards for term in terms)


@pytest.mark.every_torch
def test_the_fitted_planner_estimates_what_was_measured():
    # A run that knows of a busy host is not fitted.
    run = forked(JOBS / "faults.py", "pooling", disable="process.cpu_waits")
    record = open_record(run.path)
    recorded = current_plan(record)
    result = replan(record, recorded, Changes(observed=True), lambda done: None)
    fitted = result.fitted.plan
    for term in ("fwd_compute", "bwd_compute"):
        measured_ms = sum(rank.measured_terms_ms[term] for rank in recorded.plan.ranks)
        assert summed(fitted, term) == pytest.approx(measured_ms, rel=0.02)
        assert summed(result.best.plan, term) == pytest.approx(measured_ms, rel=0.02)
    cost = expected_cost(result.best.replayed.sourced, recorded)
    exchange_ms = summed(fitted, "fwd_comms", "bwd_comms") / 2
    assert exchange_ms == pytest.approx(cost.embedding_exchange_ms, rel=0.02)

    assert "Topology(ddr_mem_bw=" in cli("replan", run.path, "--save=better.json")
    predicted = json.loads(Path("better.json").read_text())["predicted"]
    assert predicted["step_ms_after"] == pytest.approx(cost.step_ms, abs=0.01)
    elsewhere = cli_json("replan", run.path, "--observed", "--device=cuda")
    assert elsewhere["expected_step_ms"] is None and "hbm_mem_bw" not in elsewhere["fitted"]

"""A saved file holds what matters, is judged by its plan, and serves another machine."""

import json
from pathlib import Path

import click
import pytest
from launching import JOBS, alarms, cli, cli_json, forked

from distlog.store.layout import RunError

pytestmark = pytest.mark.slow


def case(*arguments, **settings):
    return forked(JOBS / "replan_cases.py", *arguments, **settings)


def said(*arguments):
    return " ".join(cli(*arguments).split())


def lookups(plan):
    return sorted(rank["lookups"] for rank in plan["ranks"])


def test_a_cut_that_the_scripts_enumerator_ignores_is_reported_and_not_advised_again():
    before = case("own_enumerator")
    text = said("replan", before.path, "--save=cut.json")
    assert json.loads(Path("cut.json").read_text())["tables"] == {
        "hot": {"pooling_factors": [100], "sharding_types": ["column_wise"], "min_partition": 16},
        "mid": {"pooling_factors": [3]},
    }
    assert "mid pooling_factors=[3.0]" in text and "WholeTables, may ignore these cuts" in text
    after = case("own_enumerator", constraints="cut.json")
    assert "was ignored" in cli_json("diff", before.path, after.path)["gain"]["doubt"]
    [finding] = alarms(after)
    assert (finding.code, finding.tables) == ("unused_constraint", ["hot"])
    assert "WholeTables" in finding.advice
    why = said("plan", after.path, "--why=hot")
    assert "['column_wise'] was ignored: hot is table_wise" in why and "removed" not in why
    assert "removed" not in said("plan", after.path, "--why=mid")
    assert "The plan cuts" not in said("replan", after.path, "--observed")


def test_a_small_recording_stands_for_a_larger_job():
    small = case("plain")
    plan = cli_json("replan", small.path, "--world-size=4", "--scale-width=2", "--save=large.json")
    large = case("plain", 64, ranks=4, constraints="large.json")
    assert lookups(cli_json("plan", large.path)) == pytest.approx(lookups(plan))
    assert alarms(large) == []
    longer = cli_json("replan", small.path, "--scale-rows=1000")["tables"]
    assert {(t["rows"], t["dim"]) for t in longer} == {(20_000_000, 32), (3000, 32)}
    assert cli_json("replan", small.path, "--scale-rows=1e6", code=1)["error"]
    for option in ("--scale-rows=1e300", "--scale-width=1e4"):
        with pytest.raises(RunError, match=option.partition("=")[0]):
            cli("replan", small.path, option)
    text = said("replan", small.path, "--observed", "--world-size=32")
    assert "The remaining imbalance comes from hot" in text and "ids of tiny" not in text


@pytest.mark.parametrize("value", ["0", "-2", "nan", "inf", "ten"])
def test_a_scale_is_a_positive_number(value):
    with pytest.raises(click.BadParameter, match="a factor above 0"):
        cli("replan", f"--scale-rows={value}")

"""A Run, and the facts that every way of showing it shares."""

import json
import shutil
from pathlib import Path

import pytest
from launching import cli, messages
from made_up import MadeUp

import distlog
from distlog.events import job


def log(message, level="INFO", **fields):
    return job.Log(level=level, message=message, source="logging", **fields)


def test_a_run_stays_as_it_was_first_read_when_it_grows_and_is_merged_again():
    made = MadeUp().add(log("early"))
    run = distlog.load(made.path)
    assert messages(run) == ["early"]
    assert made.add(log("late")).raises(1, "bad shard").alarms() == [("crash", [1])]
    assert messages(run) == ["early"]
    assert run.sql("SELECT message FROM logs") == [{"message": "early"}]
    assert [finding.code for finding in run.findings] == ["incomplete"]


def test_a_run_that_was_read_outlives_its_directory():
    run = MadeUp().add(log("kept")).load()
    run.events("job.start")
    shutil.rmtree(run.path)
    assert (messages(run), run.findings, run.tensors()) == (["kept"], [], [])


def test_a_run_that_cannot_be_read_raises_the_public_error():
    with pytest.raises(distlog.RunError):
        distlog.load("nowhere")
    run = MadeUp().load()
    run.events()
    parquet = run.path / "events.parquet"
    parquet.write_bytes(b"damaged PAR1")
    with pytest.raises(distlog.RunError, match="cannot read"):
        distlog.load(run.path).events()


def test_a_level_is_the_same_in_logs_its_filter_and_sql():
    made = MadeUp(1).add(log("a", "DEBUG")).add(log("b", "AUDIT", levelno=33)).add(log("c", "odd"))
    about = {"type": "E", "message": "", "traceback": "", "stack": [], "state": job.RankState()}
    run = made.add(job.Failure(origin="handling", **about)).raises(0, "bad").load()
    expected = [("DEBUG", 10), ("AUDIT", 33), ("odd", 20), ("WARNING", 30), ("ERROR", 40)]
    assert [tuple(row.values()) for row in run.sql("SELECT level, levelno FROM logs")] == expected
    for lowest in (0, 20, 31, 40):
        shown = map(json.loads, cli("logs", run.path, "--json", "--level", lowest).splitlines())
        wanted = [level for level in expected if level[1] >= lowest]
        assert [(entry["level"], entry["levelno"]) for entry in shown] == wanted


def test_a_clock_offset_holds_over_a_restart_until_the_rank_moves_to_node_0():
    made = MadeUp().by_launcher(job.Clock(ranks=[1], offset_us=-3600 * 10**6)).ends()
    made.restart().add(job.Span(name="load", duration_ms=1)).ends()
    run = made.restart().by_launcher(job.Node(node=0, nodes=1, host="host-a", ranks=[0, 1])).load()
    offsets = run.sql("SELECT clock_offset_us // 1e6 AS s FROM workers WHERE rank = 1")
    assert [row["s"] for row in offsets] == [-3600, -3600, 0]
    cli("export", run.path, "--to", "perfetto", "-o", "trace.json")
    trace = json.loads(Path("trace.json").read_text())["traceEvents"]
    first, second = (item["ts"] for item in trace if item["name"] == "load")
    assert first - second == 3600 * 10**6

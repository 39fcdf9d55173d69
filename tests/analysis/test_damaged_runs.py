"""Damage costs only what it touches, and is stated."""

import gzip
import json
import os
import shutil
import signal
import sys
import tracemalloc
from pathlib import Path

import pytest
from launching import cli, cli_json, told
from made_up import MadeUp, applied, planned

import distlog
from distlog.analysis.failures import fault_file
from distlog.cli import main
from distlog.events.ranks import parse_ranks

STORED = Path(__file__).parents[1] / "stored" / "format-2"
EVENTS = 304
STACK = 'Stack (most recent call first):\n  File "train.py", line 7 in main\n'


@pytest.fixture
def run():
    path = Path(shutil.copytree(STORED, "runs/copy"))
    (path / "events.parquet").unlink()
    yield path
    shutil.rmtree(path)  # later checks would read its odd files


def one(run, pattern):
    return min(run.rglob(pattern))


def change_events(run, kind, **fields):
    for path in run.rglob("*.jsonl"):
        lines = [json.loads(text) for text in path.read_text().splitlines()]
        for line in lines:
            line["data"] |= fields if line["kind"] == kind else {}
        # The launcher has noted each segment's size, so none may become shorter.
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def change_manifest(run, **fields):
    path = run / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def gaps(run):
    return " ".join(told(f) for f in distlog.load(run).findings if f.code == "incomplete")


def opens(run, *commands):
    for command in commands:
        cli(command, run)
    summary = cli_json("show", run)
    assert (summary["status"], summary["world_size"], summary["steps"]) == ("succeeded", 2, 12)
    return summary


def test_a_sound_run_has_no_damage(run):
    assert opens(run)["events"] == EVENTS
    assert gaps(run) == ""


@pytest.mark.parametrize("pattern", ["*.progress", "*.fault", "*.memory", "manifest.json"])
def test_a_huge_file_is_named_and_not_read(run, pattern):
    os.truncate(path := one(run, pattern), 1 << 30)
    tracemalloc.start()
    try:
        assert path.name in gaps(run)
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()
    assert opens(run)["events"] == EVENTS


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_what_is_no_regular_file_is_named_and_not_opened(run, make):
    paths = [one(run, pattern) for pattern in ("*.progress", "*.fault", "*.memory", "*.gz")]
    for path in [*paths, run / "manifest.json"]:
        path.unlink()
        make(path)
    make(run / "events.parquet")
    make(segment := paths[0].with_suffix(".bulk-000001.jsonl"))
    assert opens(run, "top")["events"] == EVENTS
    stated = gaps(run)
    assert all(f"{path.name} is not a regular file" in stated for path in [*paths, segment])


def test_a_progress_file_of_other_bytes_is_named(run):
    (path := one(run, "*.progress")).write_bytes(b"\xff" * 70_000)
    assert f"{path.name} cannot be read" in gaps(run)


def test_a_shared_file_that_unpacks_without_end_costs_one_event(run):
    one(run, "*.gz").write_bytes(gzip.compress(bytes(1 << 20)) * 10_000)
    opens(run)
    assert "1 event that cannot be decoded" in gaps(run)


@pytest.mark.parametrize("rank", [9_999_999, 99_999])
def test_a_stray_rank_s_file_does_not_make_the_job_larger(run, rank):
    for path in list(run.rglob("a0-r1-*")):
        shutil.copy(path, str(path).replace("-r1-", f"-r{rank}-"))
    summary = opens(run, "collectives", "perf", "top")
    assert (summary["missing_ranks"], summary["hosts"]) == ([], {"vm": [0, 1]})
    assert str(rank) in gaps(run)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("job.start", {"world_size": 10**12}),
        ("job.start", {"world_size": -1}),
        ("torch.process_group", {"world_size": 262_145}),
        ("job.node", {"ranks": [0, 10**12]}),
        ("torch.group", {"ranks": "0-x"}),
        ("torch.group", {"ranks": "1-0"}),
        ("torchrec.sharding", {"group": "0-99999999999"}),
        ("torch.batch", {"replicas": "0-x"}),
        ("job.time", {"spent_ms": ["NaN"] * 6}),
    ],
)
def test_an_impossible_value_costs_only_its_event(run, kind, fields):
    change_events(run, kind, **fields)
    assert opens(run, "collectives")["events"] == EVENTS
    assert f"The fields of {kind} were damaged" in gaps(run)


def test_a_window_of_countless_steps_is_not_walked_through(run):
    change_events(run, "job.time", steps=10**12)
    opens(run, "perf")


@pytest.mark.parametrize(("rank", "count", "plans"), [(0, 10**12, 0), (-2, 1, 0), (1, 1, 1)])
def test_a_plan_s_shards_lie_on_possible_ranks(rank, count, plans):
    plan = applied(users=rank)
    plan.plan[0].shards[0].count = count
    assert len(MadeUp().add(planned(plan)).load().plans) == plans


def test_one_node_s_part_of_a_very_large_job_is_no_damage(run):
    change_events(run, "job.start", world_size=140_000)
    assert cli_json("show", run)["missing_ranks"] == list(range(2, 140_000))


@pytest.mark.parametrize("created", [1e300, -1e300, "today", None])
def test_a_damaged_start_time_gives_way_to_the_first_event_s(run, created):
    first = min(json.loads(line)["us"] for p in run.rglob("*.jsonl") for line in p.open())
    change_manifest(run, created=created)
    summary = opens(run)
    assert (summary["id"], summary["started"]) == ("20261229-025652-dlrm-44c7", first / 1e6)
    assert "$.created" in gaps(run)


@pytest.mark.parametrize(
    "fields",
    [
        {"attempts": []},
        {"attempts": [{"number": 7}]},
        {"attempts": [{"number": 0, "world_size": 10**12}]},
        {"attempts": [{"number": 0, "world_size": 0}]},
        {"last_time": 1e300},
        {"events": -1},
        {"command": 5},
    ],
)
def test_what_a_merge_puts_into_the_manifest_is_worked_out_again(run, fields):
    before = cli_json("show", run)
    change_manifest(run, **fields)
    assert cli_json("show", run) == before
    assert gaps(run) == ""


def test_an_error_that_no_limit_foresees_is_one_line_and_costs_one_run(run, monkeypatch, capfd):
    shutil.copytree(STORED, "runs/sound")
    monkeypatch.setattr(
        "distlog.cli.runs._itep_text", lambda summary: 1 // ("sound" in summary.path)
    )
    assert len(cli_json("runs", "--itep")["runs"]) == 1
    monkeypatch.setattr("distlog.cli.show.summarise", lambda record: 1 // 0)
    monkeypatch.setattr("distlog.recording.recorder.switch_off", lambda: None)
    monkeypatch.setattr("gc.set_threshold", lambda threshold: None)
    monkeypatch.setattr(sys, "argv", ["distlog", "show"])
    with pytest.raises(SystemExit, match="2"):
        main()
    [line] = capfd.readouterr().err.splitlines()
    assert line.startswith("distlog: ZeroDivisionError at test_damaged_runs.py:")


@pytest.mark.parametrize("stack_at", [0, 1 << 30])
def test_the_stack_at_either_end_of_a_huge_fault_file_is_found(stack_at):
    with open(path := Path("rank.fault"), "wb") as file:
        file.truncate(1 << 30)
        file.seek(stack_at)
        file.write(STACK.encode())
    assert fault_file.read(path)[:2] == (-signal.SIGTERM, ["train.py:7 in main"])


def test_a_fault_file_of_other_bytes_tells_of_no_signal():
    (path := Path("rank.fault")).write_bytes(bytes(1000))
    assert fault_file.read(path) is None


def test_ranges_of_ranks_may_overlap_and_repeat():
    assert parse_ranks("[8, 2 - 5 0-3,4]") == [0, 1, 2, 3, 4, 5, 8]
    assert parse_ranks("0-262143," * 10_000) == list(range(262_144))

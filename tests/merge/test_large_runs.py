"""The merge of long runs, and of events as large as the plan of thousands of tables."""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

import distlog
from distlog.merge import fold, packing
from distlog.merge.scratch import scratch_in
from distlog.store import layout


def write_run(lines_by_rank, lane, format=layout.FORMAT):
    run = Path("run")
    layout.create_run(run, replace(layout.Identity.new("large"), format=format))
    folder = run / layout.SPOOLS / layout.new_folder()
    folder.mkdir(parents=True)
    for rank, lines in enumerate(lines_by_rank):
        (folder / layout.Writer.new(0, rank).segment_name(lane, 0)).write_text("".join(lines))
    return run


def line(seq, data):
    return json.dumps({"seq": seq, "us": 1000 + seq, "kind": "n", "data": data}) + "\n"


@pytest.mark.parametrize("format", [1, layout.FORMAT])
def test_equal_ones_fold_unequal_ones_do_not_and_a_damaged_one_costs_only_itself(format):
    plan, other = ({"tables": [f"{prefix}{n}" for n in range(10_000)]} for prefix in "ab")
    small = {"text": "between"}
    run = write_run(
        [
            [line(0, plan), line(1, small), line(2, plan)],
            [line(0, plan), line(1, small), line(2, other)],
            [line(0, plan).replace('"a77"', '"a77'), line(1, small)],
            [line(0, plan).replace('"us": 1000', '"us": 1.5'), line(1, small)],
        ],
        layout.ESSENTIAL,
        format,
    )
    assert [(event.ranks, event.data) for event in distlog.load(run).events()] == [
        ([0, 1], plan),
        ([0, 1, 2, 3], small),
        ([0], plan),
        ([1], other),
    ]
    writers = json.loads((run / layout.MANIFEST).read_text())["writers"]
    assert [writer["damaged_lines"] for writer in writers] == [0, 0, 1, 1]


def test_a_run_that_is_packed_into_many_files_keeps_each_line_once(monkeypatch):
    monkeypatch.setattr(packing, "_FILE_BYTES", 1)
    lines = [line(seq, {"n": seq, "text": "é" * 100}) for seq in range(300)]
    torn = [*lines[:200], lines[200][:-9] + "\n", *lines[201:], '{"seq": 300, "us']
    run = write_run([lines, torn], layout.BULK)
    assert [(event.data["n"], event.ranks) for event in distlog.load(run).events()] == [
        (n, [0] if n == 200 else [0, 1]) for n in range(300)
    ]
    writers = json.loads((run / layout.MANIFEST).read_text())["writers"]
    assert [writer["damaged_lines"] for writer in writers] == [0, 2]


def test_job_log_keeps_the_start_and_the_end_of_a_long_run():
    run = write_run([[line(seq, {"n": seq}) for seq in range(9000)]], layout.BULK)
    distlog.load(run).events("none")
    text = (run / layout.JOB_LOG).read_text()
    assert re.findall(r'"n":(\d+)', text) == [str(n) for n in [*range(2000), *range(3000, 9000)]]
    assert "1,000 lines are left out" in text


@pytest.fixture
def memory_limits(monkeypatch):
    """Starts the merge with far too little, and lists what each try is given."""
    limits, connect = [], fold.connect
    monkeypatch.setattr(fold, "_MEMORY_MB", 10)
    monkeypatch.setattr(fold, "connect", lambda mb, spill: limits.append(mb) or connect(mb, spill))
    return limits


TEXTS = [str(rank) * 500_000 for rank in range(30)]


def test_a_merge_that_runs_out_of_memory_tries_again_with_twice_as_much(memory_limits):
    run = write_run([[line(0, {"text": text})] for text in TEXTS], layout.BULK)
    assert [event.data["text"] for event in distlog.load(run).events()] == TEXTS
    assert len(memory_limits) > 1
    assert memory_limits == [10 * 2**tries for tries in range(len(memory_limits))]


def test_it_never_asks_for_more_than_the_machine_has(memory_limits, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=30 << 20))
    run = write_run([[line(0, {"text": text})] for text in TEXTS], layout.BULK)
    with pytest.raises(distlog.RunError, match="too little memory"):
        distlog.load(run).events()
    assert memory_limits == [10, 20]


def test_the_folder_of_a_killed_merge_goes_and_that_of_a_running_one_stays():
    run = write_run([[line(0, {})]], layout.BULK)
    if (child := os.fork()) == 0:
        with scratch_in(run) as folder:
            (folder / "spill").write_text("half a merge")
            os._exit(0)
    os.waitpid(child, 0)
    old, young = run / ".merge-old", run / ".merge-young"  # from a release that took no lock
    old.mkdir()
    young.mkdir()
    os.utime(old, (0, 0))
    with scratch_in(run) as running:
        assert len(list(run.glob(".merge-*"))) == 4
        distlog.load(run).events()
        assert {path.name for path in run.glob(".merge-*")} == {running.name, young.name}

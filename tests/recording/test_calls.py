"""The Python names: event, span, step, logger, load and run_ranks."""

import asyncio
import gc
import logging
import math
import os
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from launching import messages

import distlog
from distlog.testing import run_ranks


def test_equal_events_fold_and_unequal_ones_do_not():
    def job(rank):
        distlog.event("same", kind="a field", loss=float("nan"))
        distlog.event("own", rank=rank)

    run = run_ranks(job, 2)
    assert [(e.ranks, e.data) for e in run.events("same")] == [
        ([0, 1], {"kind": "a field", "loss": "NaN"})
    ]
    assert sorted((e.ranks, e.data["rank"]) for e in run.events("own")) == [([0], 0), ([1], 1)]


def test_a_kind_that_collides_with_a_built_in_one_is_renamed():
    kinds = ["log", "job.exit", "torch.model", "torchrec.planner"]
    run = run_ranks(lambda: [distlog.event(kind) for kind in kinds], 1)
    assert [event.kind for event in run.events("user.*")] == [f"user.{kind}" for kind in kinds]


def test_a_span_records_arguments_result_and_error():
    @distlog.span("divide")
    def divide(a, b=2):
        return a / b

    @distlog.span("wait")
    async def wait():
        return "done"

    def job():
        with distlog.span("block"):
            assert divide(3) == 1.5
        with pytest.raises(ZeroDivisionError):
            divide(1, b=0)
        assert asyncio.run(wait()) == "done"

    spans = [event.data for event in run_ranks(job, 1).events("job.span")]
    assert [(s["name"], s.get("arguments"), s.get("result"), s.get("error")) for s in spans] == [
        ("divide", {"a": 3, "b": 2}, 1.5, None),
        ("block", None, None, None),
        ("divide", {"a": 1, "b": 0}, None, "ZeroDivisionError: division by zero"),
        ("wait", {}, "done", None),
    ]
    assert spans[1]["duration_ms"] >= spans[0]["duration_ms"]


def test_a_span_has_the_time_of_its_end_however_long_its_result_takes_to_describe():
    class Slow(list):
        def __iter__(self):
            yield time.time()
            time.sleep(0.01)

    [event] = run_ranks(distlog.span("make")(lambda: Slow([0])), 1).events("job.span")
    assert event.time <= event.data["result"][0]


def test_the_logger_carries_rank_and_step_and_its_lines_still_fold():
    def job(rank):
        extras = []
        distlog.logger.add(lambda line: extras.append(line.record["extra"]))
        distlog.step(7)
        distlog.logger.bind(table="t").info("hello")
        assert extras == [{"rank": rank, "step": 7, "table": "t"}]

    [event] = run_ranks(job, 2).events("log")
    assert (event.ranks, event.step, event.data["extra"]) == ([0, 1], 7, {"table": "t"})
    assert event.data["site"].startswith("test_calls.py:")


def test_with_distlog_off_the_calls_record_nothing():
    extras = []
    sink = distlog.logger.add(lambda line: extras.append(line.record["extra"]))
    distlog.step(3)
    distlog.event("ignored", value=1)
    with distlog.span("block"):
        distlog.logger.info("hello")
    distlog.logger.remove(sink)
    assert distlog.span("double")(lambda x: 2 * x)(4) == 8
    assert distlog.gather() is None
    assert extras == [{"rank": 0, "step": None}]
    assert not os.listdir()


@pytest.mark.every_torch
def test_the_calls_break_no_compiled_graph():
    @distlog.span("inner")
    def inner(x):
        return x.sin()

    def forward(x):
        distlog.step(1)
        with distlog.span("block"):
            distlog.event("inside", value=x)
            return inner(x) + 1

    def job():
        compiled = torch.compile(forward, fullgraph=True, backend="eager")
        distlog.event("outside", value=compiled(torch.tensor(0.0)))

    assert [event.data for event in run_ranks(job, 1).events("*side")] == [{"value": 1.0}]


@pytest.mark.every_torch
def test_a_log_call_at_a_graph_break_does_not_compile_the_recorder():
    def forward(x):
        print("between the graphs")
        logging.getLogger("app").warning("sum %s", x.sum())
        return x.cos()

    def job():
        compiled = []
        with torch._dynamo.convert_frame.register_bytecode_hook(
            lambda code, new: compiled.append(code.co_filename)
        ):
            torch.compile(forward, backend="eager")(torch.ones(2))
        assert __file__ in compiled
        assert not [file for file in compiled if file.endswith(("codec.py", "spool.py"))]

    lines = [line for line in messages(run_ranks(job, 1)) if "Dynamo" not in line]
    assert lines == ["between the graphs", "sum tensor(2.)"]


def test_events_are_filtered_by_rank_and_step():
    def job(rank):
        for step in range(3):
            distlog.step(step)
            distlog.event("at", place=[rank, step])

    events = run_ranks(job, 2).events("at", rank=1, step=2)
    assert [event.data for event in events] == [{"place": [1, 2]}]


def test_load_finds_a_run_by_path_file_name_or_age():
    older, newer = (run_ranks(lambda: None, 1, name=name).path for name in ("older", "newer"))
    for given in (older, str(older), older / "job.log", "older", older.name):
        assert distlog.load(given).path == older
    assert distlog.load().path == distlog.load("runs").path == newer


def test_load_names_what_it_cannot_find():
    with pytest.raises(Exception, match="nowhere is neither a run"):
        distlog.load("nowhere")


def test_run_ranks_records_prints_and_warnings_under_pytest():
    def job(rank, size):
        print("of", size)
        warnings.warn("careful", stacklevel=1)

    assert messages(run_ranks(job, 2)) == ["of 2", "UserWarning: careful"]


def test_a_child_that_drops_a_run_its_parent_had_read_survives():
    runs = [run_ranks(lambda: distlog.event("first"), 1)]
    assert runs[0].events("first")

    def job():
        runs.clear()
        gc.collect()
        distlog.event("alive")

    assert run_ranks(job, 1).events("alive")


def test_a_data_loader_s_workers_record_as_their_rank():
    def collate(items):
        print("loaded", *items)
        return items

    def job(rank):
        list(torch.utils.data.DataLoader([rank], num_workers=1, collate_fn=collate))

    run = run_ranks(job, 2)
    # From Python 3.12, a fork beside gloo's threads also gives a warning.
    printed = [e for e in run.events("log") if e.data["source"] != "warnings"]
    assert sorted((e.ranks, e.data["message"]) for e in printed) == [
        ([0], "loaded 0"),
        ([1], "loaded 1"),
    ]


def fail_on_rank_1(rank):
    if rank == 1:
        raise ValueError("bad shard")
    dist.barrier()


def test_run_ranks_raises_with_the_failed_rank_and_its_traceback():
    with pytest.raises(RuntimeError, match=r"(?si)rank 1.*in fail_on_rank_1.*bad shard"):
        run_ranks(fail_on_rank_1, 2)


def test_run_ranks_returns_a_failed_run_when_unchecked():
    finding = run_ranks(fail_on_rank_1, 2, check=False).findings[0]
    assert (finding.code, finding.ranks) == ("crash", [1])


def test_run_ranks_stops_its_ranks_at_the_timeout():
    with pytest.raises(RuntimeError):
        run_ranks(lambda: threading.Event().wait(), 2, timeout=1)
    run = distlog.load()
    assert "timeout of 1 s" in run.events("job.stopped")[0].data["signal"]
    assert [event.data["code"] < 0 for event in run.events("job.exit")] == [True, True]


@pytest.mark.parametrize(("size", "settings"), [(0, {}), (1, {"levle": "info"})])
def test_run_ranks_refuses_bad_arguments_before_it_starts(size, settings):
    with pytest.raises(ValueError, match=r"world_size|DISTLOG_LEVEL"):
        run_ranks(lambda: None, size, **settings)
    assert not Path("runs").exists()


def test_non_finite_fields_are_kept_as_text():
    def job():
        distlog.event("odd", nan=math.nan, low=-math.inf, none=None, zero=-0.0, big=1e308)

    [event] = run_ranks(job, 1).events("odd")
    assert event.data == {"nan": "NaN", "low": "-Infinity", "none": None, "zero": 0, "big": 1e308}

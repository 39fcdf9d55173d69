"""What `perf`, `top`, `diff` and SQL make of known times."""

import itertools
import random
import shutil
from pathlib import Path
from unittest import mock

import click
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import cli, cli_json
from made_up import MadeUp
from made_up_times import timed, with_memory

import distlog
from distlog.analysis.timing import now
from distlog.events import job
from distlog.events.collectives import WaitTimes
from distlog.events.timing import PARTS, Checkpoint, DeviceStep, Sampled, TimeWindow
from distlog.export import perfetto
from distlog.merge import excerpt
from distlog.store import budget

STORED = Path(__file__).parents[2] / "stored" / "format-1"


def steady(ms, jitter=0.0, seed=0):
    noise = random.Random(seed)
    return lambda step, rank: {"compute": ms * (1 + noise.uniform(-jitter, jitter)), "data": 1}


@settings(max_examples=8)
@given(
    st.lists(st.dictionaries(st.sampled_from(PARTS), st.floats(0, 900)), min_size=2, max_size=80)
)
def test_every_moment_is_in_exactly_one_part(steps):
    run = timed(lambda step, rank: steps[step], len(steps), ranks=1).load()
    [rank] = cli_json("perf", run.path)["ranks"]
    wall_ms = 1000 + sum(sum(step.values()) for step in steps)
    assert rank["wall_ms"] == pytest.approx(wall_ms, abs=0.5)
    assert sum(rank["spent_ms"].values()) == pytest.approx(rank["wall_ms"])
    for name in ("data", "evaluation", "checkpoint"):
        spent = sum(step.get(name, 0) for step in steps)
        assert rank["spent_ms"][name] == pytest.approx(spent, abs=0.1)


def test_the_step_leaves_out_pauses_and_the_wait_for_another_ranks_pause():
    def spend(step, rank):
        saves = {"checkpoint": 2000 * (rank == 0 and step % 10 == 9)}
        waits = {"communication": 2000 * (rank == 1 and step % 10 == 0 < step)}
        return {"compute": 5000 if step == 0 else 50 if step % 10 == 5 else 40} | saves | waits

    run = timed(spend, steps=100).load()
    for rank in cli_json("perf", run.path)["ranks"]:
        assert [rank[f"{name}_step_ms"] for name in ("median", "p95", "max")] == [40, 50, 50]
        assert rank["spent_ms"]["startup"] == 6000
        assert rank["samples_per_second"] == pytest.approx(16 / 0.041, rel=0.01)
    [row] = run.sql("SELECT sum(checkpoint_ms) AS ms, sum(step_count) AS steps FROM times")
    assert row == {"ms": 20_000, "steps": 200}
    assert "checkpoint" in cli("perf", run.path)


def window(number, other_ms, **fields):
    spent = [other_ms, 100, 0, 0, 0, 0]
    end_us = 1_760_000_100_000_000 + number * round((other_ms + 100) * 1000)
    return TimeWindow(number=number, end_us=end_us, steps=10, spent_ms=spent, **fields)


def on_a_gpu(host, device_ms, timed_steps):
    """`host` has, for each step after the first, the host's ms by part."""
    made, end_us = MadeUp(1).add(window(0, 900), 0), 1_760_000_100_000_000
    for step, parts in enumerate(host, start=1):
        spent, length = [parts.get(name, 0) for name in PARTS], sum(parts.values())
        end_us += length * 1000
        timed = [DeviceStep(step, device_ms)] if step in timed_steps else []
        fields = {"lengths_ms": [length], "longest_ms": length, "device_steps": timed}
        made.add(TimeWindow(number=step, end_us=end_us, steps=1, spent_ms=spent, **fields), step)
    return cli_json("perf", made.load().path)["ranks"][0]


@pytest.mark.parametrize(
    ("host_part", "part"), [("data", "data"), ("other", "other"), ("compute", "other")]
)
def test_on_a_gpu_a_stall_is_no_compute(host_part, part):
    host = [{"other": 100}] * 5 + [{host_part: 5100}] + [{"other": 100}] * 4
    spent = on_a_gpu(host, [0, 100, 0, 0, 0, 0], timed_steps=range(5))["spent_ms"]
    assert (spent["compute"], spent[part]) == (1000, 5000)


def test_a_host_that_runs_ahead_of_its_gpu_does_not_shorten_the_steps():
    host = [{"compute": 10}] * 9 + [{"other": 910}]
    rank = on_a_gpu(host, [0, 80, 0, 20, 0, 0], timed_steps=range(10))
    assert rank["step_ms"] == {"data": 0, "communication": 20, "compute": 80, "other": 0}
    assert (rank["median_step_ms"], rank["wall_ms"]) == (100, 2000)


def test_lines_that_load_data_share_the_time_in_which_the_gpu_was_idle():
    other, data = PARTS.index("other"), PARTS.index("data")
    # The host is away for 400 ms in ten steps, and the GPU works through half of that.
    sampled = [Sampled(other, data, "a.py:1", 6, 300), Sampled(other, data, "b.py:2", 2, 100)]
    timed = [DeviceStep(step, [20, 30, 0, 0, 0, 0]) for step in range(10, 20)]
    later = window(1, 400, lengths_ms=[50], sampled=sampled, device_steps=timed)
    perf = cli_json("perf", MadeUp(1).add(window(0, 900), 9).add(later, 19).load().path)
    assert {line["line"]: line["ms"] for line in perf["lines"]} == {"a.py:1": 150, "b.py:2": 50}
    assert perf["ranks"][0]["step_ms"] == {
        "data": 20,
        "communication": 0,
        "compute": 30,
        "other": 0,
    }


def test_the_longest_step_of_a_window_is_its_maximum_however_many_it_has():
    run = timed(lambda step, rank: {"compute": 3 if step == 250 else 2}, steps=400).load()
    assert run.sql("SELECT max(max_ms) AS ms FROM steps WHERE step > 10") == [{"ms": 3}]
    assert b'"max_ms":3.0' in Path(perfetto.export(run, None)).read_bytes()


def test_every_command_gives_one_figure_for_a_step():
    def spend(step, rank):
        saves = {"checkpoint": 400 * (rank == 0 and step % 10 == 9)}
        return {"compute": 20, "communication": 400 * (rank == 1 and step % 10 == 0 < step)} | saves

    run = timed(spend, steps=100).load()
    assert "20 ms each" in cli("show", run.path) and "20 ms median" in cli("perf", run.path)
    assert "20 ms a step" in cli("top", run.path)
    assert cli_json("diff", run.path, run.path)["times"][0]["before"] == 20
    assert run.sql("SELECT DISTINCT mean_ms, max_ms FROM steps WHERE rank = 0") == [
        {"mean_ms": 20, "max_ms": 20}
    ]
    assert "<dd>20 ms</dd>" in Path(cli("report", run.path).strip()).read_text()


def test_on_a_gpu_of_format_2_the_parts_are_the_devices_and_say_so():
    # The host enqueues for 100 ms, and then waits in `.item()` or in its generator.
    looks = [
        Sampled(0, 0, "train.py:9 in log", 30, 800),
        Sampled(0, 2, "train.py:3 in rows", 4, 100),
    ]
    made = MadeUp(1, format=2).add(window(0, 900), 9)
    made.add(window(1, 900, lengths_ms=[100], sampled=looks, device_ms=[5, 95, 0, 0, 0, 0]), 19)
    run = made.add(WaitTimes(clock="device", steps=[(12, 100, 20)])).load()
    [rank] = cli_json("perf", run.path)["ranks"]
    assert rank["step_ms"] == {"data": 5, "communication": 20, "compute": 75, "other": 0}
    assert rank["clock"] == "device" and "GPU's clock" in cli("perf", run.path)


def test_time_whose_windows_are_gone_is_stated():
    made = MadeUp(1).add(window(0, 900), 9).add(window(5, 900, lengths_ms=[100]), 59)
    [rank] = cli_json("perf", made.load().path)["ranks"]
    assert (rank["wall_ms"], rank["unrecorded_ms"]) == (6000, 4000)


def transfer(op, number=0):
    about = {"function": f"torch.{op}", "path": "/ckpt/last.pt", "is_state": True}
    return Checkpoint(number=number, op=op, duration_ms=0, **about)


def test_across_a_restart_only_the_steps_up_to_the_loaded_checkpoint_were_kept():
    made = timed(steady(99), 100, made=MadeUp().add(transfer("save"), 59, [0]))
    made.raises(1, "bad batch", step=100).exits(0, -15, stopped_by_launcher=True).restart()
    run = timed(steady(99), 40, made=made.add(transfer("load"))).load()
    found = cli_json("perf", run.path)
    spent = found["goodput"]["spent_ms"]
    assert (spent["lost_steps"], spent["restarts"]) == pytest.approx((4000, 6000), abs=1)
    assert spent["kept_steps"] + spent["startup"] == pytest.approx(10_000 + 2000)
    assert (found["resumed_from"]["attempt"], found["resumed_from"]["step"]) == (0, 59)
    assert "45% of 22.0 s went into steps that were kept" in cli("perf", run.path)


def test_a_run_of_the_first_release_has_its_step_and_says_what_it_lacks():
    path = shutil.copytree(STORED, "old")
    # Of rank 0's 79 steps after the first, 39 are in windows with a lower mean than step 7's.
    assert cli_json("perf", path)["ranks"][0]["median_step_ms"] == 51.525
    assert "An earlier release" in cli("perf", path)
    assert cli_json("diff", path, timed(steady(10)).load().path)["step_ms"][0]["before"] is None


def test_perf_and_top_fit_a_screen_with_1024_ranks_and_top_merges_nothing():
    def spend(step, rank):
        return {"compute": 20, "other" if rank == 700 else "communication": 30}

    made = with_memory(lambda place, rank: rank, timed(spend, 6, 1024), points=2)
    for own in made._spools.values():
        own.close()
    screen = cli("top", made.path).splitlines()
    assert len(screen) < 24 and max(map(len, screen)) <= 100
    assert not (made.path / "events.parquet").exists()
    [slowest] = [row for above, row in itertools.pairwise(screen) if above.startswith("rank ")]
    assert slowest.split()[0] == "700"
    assert "50 ms a step" in screen[2] and "host 2.0 GiB (rank 1023)" in "".join(screen)
    assert len(cli("perf", made.path).splitlines()) < 45


def started_with(*words, **variables):
    made = MadeUp()
    made.spool(None).close()
    shutil.rmtree(made.folder)
    made._spools.clear()
    about = {"cwd": ".", "versions": {}, "environment": variables, "world_size": 2}
    return made.by_launcher(job.Start(launcher="torchrun", command=["torchrun", *words], **about))


def test_diff_names_what_was_set_differently_with_no_torchrec():
    a = started_with("--standalone", "train.py", "--lr", "0.1", "--fast", "dim=8", DISTLOG_NAME="a")
    b = started_with("--standalone", "train.py", "--lr=0.2", "dim=8", NCCL_ALGO="Tree")
    found = cli_json("diff", a.load().path, b.load().path)
    assert {change["name"]: (change["before"], change["after"]) for change in found["setup"]} == {
        "arguments.--lr": ("0.1", "0.2"),
        "arguments.--fast": ("(given)", None),
        "environment.NCCL_ALGO": (None, "Tree"),
    }
    assert (found["inputs"], found["tables"], found["ranks"], found["gain"]) == ([], [], [], None)
    with pytest.raises(distlog.RunError, match="too few timed steps"):
        cli("diff", a.path, b.path, "--fail-slower", "5%")


def one_hiccup(step, rank):
    return {"compute": 50 + 4000 * (step == 70), "data": 1}


@pytest.mark.parametrize(
    ("spend", "code", "words"),
    [
        (steady(50, 0.05, seed=1), 0, "within the runs' own noise"),
        (steady(52, 0.05, seed=1), 0, "slower"),
        (steady(55, 0.05, seed=1), 1, "% more time, which is beyond"),
        (steady(40, 0.05, seed=1), 0, "faster"),
        (lambda step, rank: {"compute": 20}, 0, "B is faster: each step takes 60."),
        (lambda step, rank: {"compute": 153}, 1, "B is slower: each step takes 3.0 times as long"),
        (steady(54, 0.9, seed=1), 0, "within the runs' own noise"),
        (one_hiccup, 0, "within"),
        (lambda step, rank: {"compute": 50, "data": 80 * (step % 8 == 0)}, 1, "beyond"),
        (lambda step, rank: {"compute": 50 + step / 4}, 1, "beyond"),
    ],
)
def test_the_gate_fails_only_for_what_is_slower_beyond_the_limit_and_the_noise(spend, code, words):
    a, b = (timed(one, ranks=1).load().path for one in (steady(50, 0.05), spend))
    assert words in " ".join(cli("diff", a, b, "--fail-slower", "5%", code=code).split())


def test_runs_with_other_batches_are_compared_by_the_sample():
    a = timed(steady(49), ranks=1).load().path
    b = timed(steady(79), ranks=1, batch=lambda step: 32).load().path
    speed = cli_json("diff", a, b, "--fail-slower", "5")["speed"]
    assert (speed["per"], speed["slower_by"]) == ("sample", pytest.approx(-0.2))
    with pytest.raises(click.BadParameter, match=r"could mean 0\.05% or 5%"):
        cli("diff", a, b, "--fail-slower", "0.05")


def test_top_has_each_ranks_times_where_its_log_has_crowded_them_out(monkeypatch):
    room = excerpt._ROOMS[excerpt.Extent.ENDS]._replace(all_bytes=0)  # as with thousands of ranks
    monkeypatch.setitem(excerpt._ROOMS, excerpt.Extent.ENDS, room)
    made = MadeUp(2)
    for rank in made.ranks:
        made.spool(rank).share_bytes = 1 << 13  # no room for times in the essential lane
        made.spool(rank).emit(job.Process(host="host-a", pid=1))
    with mock.patch.object(budget, "segment_bytes", lambda share: 1 << 30):
        timed(lambda step, rank: {"compute": 50}, steps=100, made=made)
        made.add(job.Log(level="INFO", message="x" * 5000, source="stdout"))
    assert "50 ms a step, 640 samples a second" in cli("top", made.path)  # 16 in 50 ms on each


def test_top_checks_again_at_once_when_the_job_fails_and_otherwise_only_when_due(monkeypatch):
    monkeypatch.setattr(now, "_PAUSE_FOR_A_CPU_SECOND", 1e9)
    made, findings = MadeUp(2), now.LatestFindings()
    with mock.patch.object(now, "examine", wraps=now.examine) as examine:
        assert [now.now(made.path, findings).findings for _ in range(2)] == [[], []]
        assert examine.call_count == 1
    made.raises(1, "bad batch")
    assert [found.code for found in now.now(made.path, findings).findings] == ["crash"]


def test_top_does_not_go_on_blaming_a_victim_whose_end_arrived_first(monkeypatch):
    monkeypatch.setattr(now, "_PAUSE_FOR_A_CPU_SECOND", 1e9)
    made, findings = MadeUp(2), now.LatestFindings()
    made.raises(0, "Connection closed by peer", type="RuntimeError")
    assert now.now(made.path, findings).status == "failed"
    made.us -= 5_000_000
    made.raises(1, "bad batch").by_launcher(job.End())
    found = now.now(made.path, findings).findings[0]
    assert (found.ranks, "bad batch" in found.summary) == ([1], True)

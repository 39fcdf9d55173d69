"""When room runs out, lines go first, and series get coarser but keep their whole span."""

import itertools
import math
import os
import random
import signal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import alarms, cli_json
from made_up import MadeUp

import distlog
from distlog.events import job
from distlog.events.learning import Checksums
from distlog.events.metrics import MetricValues, NotableValues, SeriesPart, Window
from distlog.events.timing import StepWaits, TimeWindow
from distlog.store import layout
from distlog.testing import run_ranks

STEPS_A_PERIOD = 50


def with_share(share_bytes):
    made = MadeUp(ranks=1)
    made.spool(0).share_bytes = share_bytes
    return made


def add_metrics(made, period, names=("loss",), value=1.0, highest=None, kind=MetricValues):
    first, last = period * STEPS_A_PERIOD, (period + 1) * STEPS_A_PERIOD - 1
    window = Window(first, last, made.us, STEPS_A_PERIOD, value, value, highest or value)
    parts = [
        SeriesPart(
            name=name, source="loss" if name == "loss" else "user", serial=first, windows=[window]
        )
        for name in names
    ]
    made.add(kind(series=parts), last)


def add_times(made, period):
    last = (period + 1) * STEPS_A_PERIOD - 1
    spent = [0, 4000, 1000, 0, 0, 0]
    made.add(
        TimeWindow(
            number=period,
            end_us=made.us,
            steps=STEPS_A_PERIOD,
            spent_ms=spent,
            lengths_ms=[100] * 20,
            longest_ms=100,
            phases_ms={"running": 5000},
            waits=[StepWaits(last, "host", 100, {"0": 1})],
        ),
        last,
    )


def add_lines(made, count):
    for _ in range(count):
        made.add(job.Log(level="INFO", message="x" * 500, source="stdout"))


def windows_of(run, name="loss"):
    query = f"SELECT first_step, step, count, value, max FROM metrics WHERE name = '{name}'"
    return sorted(tuple(row.values()) for row in cli_json("sql", run.path, query))


def assert_whole(windows, steps):
    assert sum(count for _, _, count, *_ in windows) == steps
    assert (windows[0][0], windows[-1][1]) == (0, steps - 1)
    assert all(later[0] == earlier[1] + 1 for earlier, later in itertools.pairwise(windows))


def spool_bytes(run):
    return sum(segment.size for segment in layout.run_segments(run.path))


def test_lines_go_before_any_series_gets_coarser():
    made = with_share(1_000_000)
    for period in range(400):
        add_metrics(made, period, value=1 + 1 / (period + 1))
        add_times(made, period)
        add_lines(made, 20)
    run = made.load()
    assert spool_bytes(run) < 1_000_000
    assert [value for *_, value, _ in windows_of(run)] == [1 + 1 / n for n in range(1, 401)]
    assert len(run.events("job.time")) == 400 and not run.events("job.outline")
    [note] = [finding for finding in run.findings if finding.code == "incomplete"]
    assert note.severity == "note" and "are complete" in note.evidence[1]


@pytest.mark.slow
def test_a_week_of_one_of_1024_ranks_keeps_every_series_under_the_default_budget():
    share_bytes, periods = (10 << 30) // 1024, 7 * 24 * 120
    made, names = with_share(share_bytes), ["loss", *(f"train/metric_{n}" for n in range(20))]
    noise = [random.Random(0).random() for _ in range(256)]
    for period in range(periods):
        add_metrics(made, period, names, value=1 + 1 / (period + 100))
        add_times(made, period)
        add_lines(made, 2)
        if period % 2 == 0:
            sums = Checksums(model=0, updates=period, sums=noise, norms=noise)
            made.add(sums, period * STEPS_A_PERIOD)
    run, steps = made.load(), periods * STEPS_A_PERIOD
    assert spool_bytes(run) < share_bytes
    for name in (names[0], names[-1]):
        assert_whole(windows := windows_of(run, name), steps)
        assert max(count for _, _, count, *_ in windows) < steps / 30
    assert run.sql("SELECT sum(step_count) AS steps, max(mean_ms) AS ms FROM steps") == [
        {"steps": steps, "ms": 5000 / STEPS_A_PERIOD}
    ]
    times = [event.data for event in run.events("job.time")]
    assert sum(window["spent_ms"][2] for window in times) == 1000 * periods
    assert {length for window in times for length in window["lengths_ms"]} == {100}
    checked = [event.step for event in run.events("torch.checksums")]
    assert all(later <= 2.1 * earlier + 200 for earlier, later in itertools.pairwise(checked))
    assert checked[-1] >= steps - 2 * STEPS_A_PERIOD
    assert "coarser" in run.findings[-1].evidence[1] and not alarms(run)


@settings(max_examples=12)
@given(st.integers(20_000, 100_000), st.integers(1, 1200), st.randoms(use_true_random=False))
def test_a_series_counts_each_value_once_and_keeps_its_extremes_wherever_the_job_stops(
    share_bytes, periods, chance
):
    made, chance = with_share(share_bytes), random.Random(chance.random())
    values = [chance.uniform(1, 2) for _ in range(periods)]
    for period, value in enumerate(values):
        kind = NotableValues if chance.random() < 0.01 else MetricValues
        add_metrics(made, period, value=value, kind=kind)
        add_lines(made, chance.randrange(3))
        if chance.random() < 0.2:
            made.add(Checksums(model=0, updates=period, sums=values[:99], norms=[]), period)
    windows = windows_of(made.load())
    assert_whole(windows, periods * STEPS_A_PERIOD)
    assert max(highest for *_, highest in windows) == max(values)
    total = sum(count * mean for _, _, count, mean, _ in windows)
    assert total == pytest.approx(sum(values) * STEPS_A_PERIOD)


def coarse_run(value_at, highest_at=lambda period: None):
    made = with_share(50_000)
    for period in range(2000):
        add_metrics(made, period, value=value_at(period), highest=highest_at(period))
    return made.load()


def test_a_spike_in_a_coarse_window_is_found_and_placed_no_closer_than_is_known():
    [spike] = alarms(coarse_run(lambda period: 1, lambda period: 90 if period == 900 else None))
    first, last = map(int, spike.summary.split("between steps ")[1].split(",")[0].split(" and "))
    assert spike.code == "loss_spike" and first <= 900 * STEPS_A_PERIOD < last


def test_a_loss_that_rises_slowly_is_no_spike_in_a_coarse_window():
    assert not alarms(coarse_run(lambda period: 1 + min(max(period - 900, 0), 100) / 50))


def test_a_coarse_series_keeps_the_first_step_that_is_not_finite():
    windows = windows_of(coarse_run(lambda period: 1 if period < 901 else math.nan))
    assert min(first for first, _, _, mean, _ in windows if mean != 1) == 901 * STEPS_A_PERIOD


def outcomes(run):
    return {check["code"]: check for check in cli_json("doctor", run.path)["checked"]}


@pytest.mark.parametrize("lost, outcome", [(0, "clear"), (7, "unknown")])
def test_no_check_of_a_series_is_clear_where_events_were_lost(lost, outcome):
    made = with_share(1 << 30)
    add_metrics(made, 0)
    made.spool(0).skip(lost)
    add_metrics(made, 9)
    check = outcomes(made.load())["loss_spike"]
    assert check["outcome"] == outcome and ("rank 0 were lost" in check["reason"]) == bool(lost)


def test_the_budget_does_not_explain_a_segment_of_series_that_has_gone():
    made = with_share(50_000)
    for period in range(2000):
        add_metrics(made, period)
    os.unlink(layout.segments(made.folder, layout.SERIES)[0].path)
    assert outcomes(made.load())["loss_spike"]["outcome"] == "unknown"


def bytes_of_metrics(count):
    def job():
        for step in range(4000):
            distlog.step(step)
            for number in range(count):
                distlog.metric(f"train/metric_{number:03}", 1 + math.sin(step * 7 + number))

    run = run_ranks(job, 1)
    paths = (Path(segment.path) for segment in layout.run_segments(run.path))
    lines = (line for path in paths for line in path.read_bytes().splitlines())
    return sum(len(line) for line in lines if b'"job.metrics"' in line and _step(line) > 1100)


def _step(line):
    return int(line.rpartition(b'"step":')[2][:-1])


def test_ten_times_the_metrics_take_about_ten_times_the_bytes():
    assert bytes_of_metrics(100) < 11 * bytes_of_metrics(10)


def test_the_values_of_open_windows_outlive_a_kill():
    def job():
        for step in range(1130):
            distlog.step(step)
            for number in range(30):
                distlog.metric(f"m{number}", step % 5)
        os.kill(os.getpid(), signal.SIGKILL)

    run = run_ranks(job, 1, check=False)
    for name in ("m0", "m29"):
        assert_whole(windows := windows_of(run, name), 1130)
        assert sum(count * mean for _, _, count, mean, _ in windows) == pytest.approx(2 * 1130)

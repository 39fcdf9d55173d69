"""What the charts of metrics hold, without a browser."""

import math
import random

import pytest
from ddp_job import DDP, Net, spoilt, train
from launching import cli, cli_json
from made_up import MadeUp
from made_up_metrics import with_metric

from distlog.cli.terminal import open_record
from distlog.events.metrics import LOSS, RATE, USER, MetricValues, SeriesPart, Window
from distlog.report import charts, metrics
from distlog.testing import run_ranks


def first_view(made):
    return metrics.section(open_record(made.load().path)).blocks[0].views[0]


def test_the_loss_has_its_band_and_its_spike_is_marked_and_a_rate_holds_to_the_end():
    run = run_ranks(lambda: train(DDP(Net()), spoilt(40, 1, 37, 1000)), 2)
    [loss], [rate] = (chart.views for chart in metrics.section(open_record(run.path)).blocks)
    [line], [held] = loss.lines, rate.lines
    assert line.low[37] < 100 < line.y[37] < line.high[37]
    assert line.ranks[0][37] < 100 < line.ranks[1][37] and loss.shown_ranks == [0, 1]
    assert [(mark.step, mark.text) for mark in loss.marks] == [(37, "loss_spike")]
    assert (held.name, held.x, held.y, held.ranks) == ("lr", [0, 39], [0.01, 0.01], {})


def noisy(change):
    draw = random.Random(0)
    return lambda step, rank: 2 / (1 + step) + draw.gauss(1, 0.02) + change(step, rank)


def not_finite_in_turn(step, rank):
    return math.nan if step > 50 or (step, rank) == (50, 29) else 0


@pytest.mark.parametrize(
    ("change", "ranks", "caption"),
    [
        (lambda step, rank: 0, [], "No rank stands out."),
        (lambda step, rank: 0.05 * (rank in (17, 30)), [17, 30], "Ranks 17,30 stand out."),
        (lambda step, rank: 0.5 * ((step, rank) == (80, 21)), [21], "Rank 21 stands out."),
        (not_finite_in_turn, [29], "Rank 29 stands out."),
        (lambda step, rank: math.nan if step > 50 else 0, [], "No rank stands out."),
    ],
)
def test_of_many_ranks_those_that_stand_out_are_drawn(change, ranks, caption, monkeypatch):
    monkeypatch.setattr(metrics, "_RANK_VALUES", 1000)
    view = first_view(with_metric(MadeUp(32), noisy(change), name="error", source=USER))
    assert view.shown_ranks == ranks and view.caption.startswith(caption)
    assert list(view.lines[0].ranks) == [*range(10 - len(ranks)), *ranks]


def test_a_point_of_a_long_run_says_which_steps_it_is_the_mean_of():
    made = with_metric(MadeUp(), lambda step, rank: step + 10_000 * rank, range(3000))
    [line] = first_view(made).lines
    assert (line.spans[1], line.y[1], line.ranks[1][1]) == ((3, 5), 5004, 10_004)


def test_a_rate_that_changes_on_one_rank_only_holds_on_the_other():
    made = MadeUp()
    for rank, steps in enumerate([[0], [0, 5]]):
        made.ranks = [rank]
        with_metric(made, lambda step, rank: 0.1 * (step == 0), steps, "lr", RATE)
    made.ranks = range(2)
    assert first_view(made).lines[0].ranks == {0: [0.1, 0.1], 1: [0.1, 0]}


@pytest.mark.parametrize(
    ("values", "kept"),
    [
        ([1e9, 1e9 + 1, 1e9 + 2], [10**9, 10**9 + 1, 10**9 + 2]),
        ([0.0, 123_456_789.0, 123_456_790.0], [0, 123_456_789, 123_456_790]),
        ([0.99999912, 0.99999934], [0.99999912, 0.99999934]),
        ([0.123456789, 3.0, math.inf, None], [0.12346, 3, None, None]),
        ([-1.7e308, 1.7e308], [-1.7e308, 1.7e308]),
    ],
)
def test_rounding_keeps_a_slow_rise(values, kept):
    assert charts.rounded(values) == kept


def test_diff_names_the_steps_of_a_mean_and_takes_the_same_ones_from_both_runs():
    a = with_metric(MadeUp(1), lambda step, rank: step, range(20))
    with_metric(a, lambda step, rank: 1e9 + step, [19], "tokens", USER)
    b = with_metric(MadeUp(1), lambda step, rank: 2 * step, range(12, 40))  # it was resumed
    with_metric(b, lambda step, rank: 1e9, [19], "tokens", USER)
    paths = a.load().path, b.load().path
    printed = " ".join(cli("diff", *paths).split())
    assert "loss, mean of steps 15-19 17 34 " in printed
    assert "tokens at step 19 1,000,000,019 1,000,000,000" in printed
    loss = cli_json("diff", *paths)["metrics"][0]
    assert (loss["first_step"], loss["step"]) == (15, 19)


def test_diff_weighs_a_window_by_its_steps():
    windows = [Window.of(step, 1 + step, 9) for step in range(6)]
    windows += [Window(6, 14, 20, 9, 1, 1, 1), Window.of(15, 21, 11)]
    part = SeriesPart(name="loss", source=LOSS, serial=0, windows=windows)
    path = MadeUp(1).add(MetricValues(series=[part])).load().path
    assert "loss, mean of steps 6-15 2 2" in " ".join(cli("diff", path, path).split())

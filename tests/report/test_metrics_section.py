"""The charts of metrics."""

from ddp_job import DDP, Net, spoilt, train

from distlog.cli.terminal import open_record
from distlog.report import metrics
from distlog.testing import run_ranks


def test_the_loss_has_its_band_and_its_spike_is_marked_and_a_rate_holds_to_the_end():
    run = run_ranks(lambda: train(DDP(Net()), spoilt(40, 1, 37, 1000)), 2)
    [loss], [rate] = (chart.views for chart in metrics.section(open_record(run.path)).blocks)
    lowest, highest, mean = (trace["y"][37] for trace in loss.data)
    assert lowest < 100 < mean < highest
    assert [(mark["x"], mark["text"]) for mark in loss.layout["annotations"]] == [
        (37, "loss_spike")
    ]
    assert (rate.data[-1]["x"], rate.data[-1]["y"]) == ([0, 39], [0.01, 0.01])

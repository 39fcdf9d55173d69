"""Restarts inside one made-up run, which load what the first attempt saved after step 39."""

import pytest
import torch
from launching import cli
from made_up import MadeUp
from made_up_resumes import add_load, add_save, fingerprint
from made_up_times import timed
from resumed_runs import audit

from distlog.events.learning import Batch
from distlog.events.metrics import MetricValues, SeriesPart, Window
from distlog.events.resuming import Fingerprint, FirstRates, Schedule

WARM_UP = [0.1, 0.2, 0.3, 0.4, 0.5]


def add_series(made, name, values, first_step=0):
    windows = [Window.of(first_step + at, made.us, value) for at, value in enumerate(values)]
    made.add(MetricValues(series=[SeriesPart(name=name, source=name, serial=0, windows=windows)]))


def restarted(before=None, after=None, ranks=2):
    made = MadeUp()
    add_save(made, 39, **(before or {}))
    return add_load(made.restart(ranks), 40, **(after or {}))


@pytest.mark.parametrize(
    ("recent", "first", "outcome"),
    [
        ([1, 1.1] * 20, [5, 4.8, 4.7], "found: In attempt 1, the loss jumped"),
        ([3, 3.1] * 20, [4.2, 4.1, 4], "found: In attempt 1, the loss jumped"),
        ([3, 3.01] * 20, [3.2, 3.2, 3.2], "clear"),  # another shard of the data
        ([1, 1.1] * 20, [5, 1.1, 1], "clear"),  # one hard batch
        ([0.2, 2] * 20, [5, 4.8, 4.7], "clear"),  # a noisy loss
    ],
)
def test_a_loss_that_jumps_and_stays_up(recent, first, outcome):
    made = MadeUp()
    add_series(made, "loss", recent)
    add_load(add_save(made, 39).restart(), 40)
    add_series(made, "loss", first, 40)
    assert audit(made.load()).startswith(outcome)


@pytest.mark.parametrize(("cycles", "outcome"), [(1, "found"), (2, "clear")])
def test_warm_restarts_by_hand_may_fall_on_the_save(cycles, outcome):
    first = FirstRates(optimizer=0, rates=WARM_UP, base=0.1)
    made = MadeUp().add(first)
    add_series(made, "lr", [*WARM_UP, 0.9] * cycles)
    add_load(add_save(made, 39, rates={0: 0.9}).restart(), 40).add(first)
    assert audit(made.load()).startswith(outcome)


@pytest.mark.parametrize(
    ("saved_at", "now", "outcome"),
    [
        (40, (0, 100), "found"),
        (40, (40, 100), "clear"),
        (40, (0, 60), "clear"),
        (100, (0, 100), "clear"),
    ],
)
def test_a_scheduler_at_zero_is_a_fault_unless_it_was_changed_or_had_ended(saved_at, now, outcome):
    before, after = Schedule("Cosine", saved_at, 100), Schedule("Cosine", *now)
    run = restarted({"schedules": [before]}, {"schedules": [after]}).load()
    assert audit(run).startswith(outcome)


@pytest.mark.parametrize(("saved_at", "outcome"), [(25, "found"), (45, "found"), (60, "clear")])
def test_a_stepwise_decay_at_zero_is_a_fault_unless_it_keeps_its_turns(saved_at, outcome):
    before, after = Schedule("StepLR", saved_at, 0, 30), Schedule("StepLR", 0, 0, 30)
    run = restarted({"schedules": [before]}, {"schedules": [after]}).load()
    assert audit(run).startswith(outcome)


@pytest.mark.parametrize(("rates", "outcome"), [([0.9, 0.8], "found"), ([0.95, 0.9], "clear")])
def test_a_function_of_the_epoch_begins_again_if_its_rates_do(rates, outcome):
    made = MadeUp()
    add_series(made, "lr", [1, 0.9, 0.8, 0.7])
    add_save(made, 39, schedules=[Schedule("LambdaLR", 4, 0)]).restart()
    add_load(made, 40, schedules=[Schedule("LambdaLR", 0, 0)])
    add_series(made, "lr", [0.6, *rates], 40)
    assert audit(made.load()).startswith(outcome)


@pytest.mark.parametrize(
    ("after", "outcome"),
    [
        ({"without_moments": ["w"]}, "found: In attempt 1, the optimizer's state starts afresh"),
        ({}, "needless: the job takes only weights"),  # it is frozen now
        (
            {"without_moments": ["w"], "weights": [Fingerprint("w", [2], 32, "", 2, 1, 1)]},
            "needless",
        ),
    ],
)
def test_a_frozen_or_reshaped_weight_shows_fine_tuning(after, outcome):
    before = {"moments": [fingerprint()._replace(name="w:exp_avg")]}
    assert audit(restarted(before, after).load()).startswith(outcome)


def test_only_the_rank_whose_shard_is_lost_is_named():
    def shard(rank, total):
        return [fingerprint(total, piece=f"half {rank}", samples=2)]

    made = MadeUp()
    for rank in made.ranks:
        add_save(made, 39, [rank], weights=shard(rank, rank + 1))
    made.restart()
    for rank in made.ranks:
        add_load(made, 40, [rank], weights=shard(rank, 1))
    assert ("bad_resume", [1]) in made.alarms()


def test_pieces_that_do_not_add_up_are_unknown_in_another_world_size():
    before = {"weights": [fingerprint(1, piece="rank 0 of 2", samples=0)]}
    after = {"weights": [fingerprint(2, piece="rank 0 of 3", samples=0)]}
    assert audit(restarted(before, after, ranks=3).load()).startswith("unknown: the weights are")


@pytest.mark.parametrize("seed", range(3))
def test_moments_may_be_rounded_to_bfloat16_but_not_replaced(seed):
    def moments(values):
        values = values.double()
        figures = values.sum().item(), values.norm().item()
        return {"moments": [Fingerprint("w:exp_avg", [64], 32, "", 64, *figures)]}

    saved, other = torch.randn(2, 64, generator=torch.Generator().manual_seed(seed))
    assert audit(restarted(moments(saved), moments(saved.bfloat16())).load()).startswith("clear")
    assert "optimizer's state" in audit(restarted(moments(saved), moments(other)).load())


@pytest.mark.parametrize(
    ("length", "steps_before", "steps_after", "outcome"),
    [
        (40, 40, 40, "unknown: the first batches"),
        (40, 45, 5, "clear"),
        (40, 40, 45, "clear"),
        (1000, 45, 5, "found"),
        (1000, 40, 45, "found"),
    ],
)
def test_a_list_of_batches_may_begin_again_only_if_it_had_ended(
    length, steps_before, steps_after, outcome
):
    made = MadeUp()
    for step in range(steps_before):
        made.add(Batch(fingerprint=step % length), step)
    add_load(add_save(made, 39).restart(), 40)
    for step in range(steps_after):
        made.add(Batch(fingerprint=step % length), 40 + step)
    assert audit(made.load()).startswith(outcome)


def test_a_job_that_saves_every_few_steps_has_not_just_ended_its_first_epoch():
    made = timed(lambda *_: {"compute": 20}, steps=45)
    for step in range(3):
        made.add(Batch(fingerprint=step), step)
    add_load(add_save(add_save(made, 19), 39, number=2).restart(), 40)
    for step in range(3):
        made.add(Batch(fingerprint=step), 40 + step)
    assert "the data is read again" in audit(made.load())


def test_saved_weights_that_equal_a_copy_may_be_its_average():
    run = restarted({"copies": [fingerprint()._replace(name="copy 1's w")]}).load()
    assert audit(run).startswith("unknown: the saved weights equal a copy")


def test_no_findings_is_not_said_alone_if_the_resume_could_not_be_checked():
    path = add_load(MadeUp(), 40).load().path
    for command in ("doctor", "show"):
        _, _, said = " ".join(cli(command, path).split()).partition("No findings")
        assert said.partition(". ")[0].endswith("could not be checked")

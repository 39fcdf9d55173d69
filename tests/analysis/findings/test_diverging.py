"""Made-up losses that rise for good, and the healthy ones that look most like them."""

import math
import random

import pytest
from made_up import MadeUp

from distlog.analysis.findings.learning import diverging
from distlog.analysis.training.loss_rise import rise_of
from distlog.analysis.training.metrics import Metric, Spread
from distlog.events.metrics import LOSS, NORM, RATE, USER, MetricValues, Point, SeriesPart
from distlog.events.zeroing import Zeroing


def learning(step):
    return 0.3 + 2 * math.exp(-step / 25)


def ramp(step, start, length):
    return min(max(step - start, 0) / length, 1)


def noisy(course, steps=600, noise=0.05, seed=0):
    draw = random.Random(seed)
    return [course(step) * draw.lognormvariate(0, noise) for step in range(steps)]


def severity(values, width=1):
    """Judges a loss of which nothing else is known, in windows of so many steps."""
    chunks = [values[at : at + width] for at in range(0, len(values), width)]
    curve = [
        Spread(at * width + len(chunk) - 1, sum(chunk) / len(chunk), min(chunk), max(chunk))
        for at, chunk in enumerate(chunks)
    ]
    loss = Metric("loss", LOSS, 0, [0], 0, len(values) - 1, len(values), curve[0].mean, 0, 0, 0)
    rise = rise_of(curve, loss.first)
    return rise and diverging.severity_of(loss, rise, [], is_single=True)


HEALTHY = {
    "warm restarts": noisy(lambda s: learning(s) + 0.4 * (1 + math.cos(math.pi * (s % 150) / 150))),
    "very noisy": noisy(learning, noise=1.5),
    "flat and very noisy": noisy(lambda s: 1, noise=1.5, seed=1),
    "curriculum": noisy(lambda s: (1 + s // 150) * (0.3 + math.exp(-(s % 150) / 40))),
    "gradual curriculum": noisy(lambda s: learning(s) + s / 200),
    "annealed weight": noisy(lambda s: learning(s) + 4 * ramp(s, 100, 200)),
    "annealed from the start": noisy(lambda s: 0.5 + 20 * ramp(s, 0, 300)),
    "negative": noisy(lambda s: -5 + learning(s) + 4 * ramp(s, 200, 50)),
    "policy gradient": [random.Random(s).gauss(s / 300 - 0.5, 0.3) for s in range(600)],
    "growing values": noisy(lambda s: math.exp(-s / 10) + (s / 60) ** 2, noise=0.5),
    "distance from a copy": noisy(lambda s: 1e-8 + s / 2000),
    "spike that recovers": noisy(lambda s: learning(s) + (s >= 200) * 50 * 0.97 ** abs(s - 200)),
    "huge spike": noisy(lambda s: learning(s) + (s >= 200) * 1e5 * 0.9 ** abs(s - 200)),
}
DIVERGING = {
    "climbs": noisy(lambda s: learning(s) + 0.3 * 1.02 ** max(s - 200, 0) - 0.3, 450),
    "collapses": noisy(lambda s: learning(s) + 12 * ramp(s, 200, 10), noise=0.2),
    "explodes at once": noisy(lambda s: 1.5**s, 60),
    "too high from the start": noisy(lambda s: 2 + 60 * ramp(s, 2, 5), noise=0.3),
    "overflows": [*noisy(learning, 100), 3, 1e2, 1e6, 1e20, math.inf, math.nan],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loss_gets_no_warning_at_any_time(name):
    values = HEALTHY[name]
    for steps in [*range(1, 60), *range(60, len(values), 9)]:
        assert "warning" not in (severity(values[:steps]), severity(values[:steps], 16)), steps


@pytest.mark.parametrize("name", DIVERGING)
def test_a_loss_far_above_its_start_is_a_warning(name):
    assert severity(DIVERGING[name]) == "warning"


def test_pure_noise_gets_no_warning_and_hardly_a_note():
    draw = random.Random(0)
    squared_errors = ([draw.gauss(0, 1) ** 2 for _ in range(40)] for _ in range(2000))
    found = [verdict for verdict in map(severity, squared_errors) if verdict]
    assert "warning" not in found and len(found) <= 4


def test_a_collapse_shows_through_much_noise():
    assert severity(noisy(lambda s: learning(s) + 12 * ramp(s, 200, 10), 400, 0.8)) == "warning"


def test_a_coarse_series_shows_it_too():
    assert severity(noisy(lambda s: learning(s / 100) + 9 * (s > 20_000), 30_000), 512) == "warning"


def add(made, name, source, values, ranks=None):
    pairs = values.items() if isinstance(values, dict) else enumerate(values)
    points = [Point(step, step + 1, value) for step, value in pairs]
    part = SeriesPart(name=name, source=source, serial=0, points=points)
    return made.add(MetricValues(series=[part]), ranks=ranks)


def trained(values):
    return add(MadeUp(), "loss", LOSS, values)


def keeps_gradients(made):
    for step in range(1, 11):
        made.add(Zeroing(optimizer="SGD", number=0, is_kept=True), step)
    return made


def told(made):
    return [(f.severity, f.code, f.ranks) for f in made.load().findings]


MILD = noisy(lambda s: learning(s) + 1.5 * ramp(s, 200, 20), 400)


def test_a_rise_that_a_change_of_task_would_explain_is_a_note():
    assert told(trained(MILD)) == [("note", "diverging", [])]


@pytest.mark.parametrize(
    ("name", "source", "values", "cause"),
    [
        ("lr", RATE, {0: 0.01, 200: 0.5}, "the learning rate jumped to 0.5 at step 200"),
        ("grad_norm", NORM, [1] * 190 + [20] * 210, "the gradient norm grew from step 190"),
    ],
)
def test_a_cause_makes_it_a_warning_and_comes_first(name, source, values, cause):
    [finding] = add(trained(MILD), name, source, values).load().findings
    assert (finding.severity, finding.code) == ("warning", "diverging")
    assert finding.summary.startswith(cause) and 200 <= finding.step <= 205


def test_a_restarted_rate_and_a_norm_that_follows_the_loss_are_no_causes():
    made = add(trained(MILD), "lr", RATE, {0: 0.5, 100: 0.01, 200: 0.5})
    assert add(made, "grad_norm", NORM, [value**2 for value in MILD]).alarms() == []


def test_an_opponents_loss_may_rise():
    made = add(trained(noisy(learning)), "loss_2", LOSS, noisy(lambda s: 0.7 + 9 * ramp(s, 3, 15)))
    assert told(made) == []


def test_kept_gradients_are_told_once_whether_or_not_the_loss_has_risen():
    for values, code in ((MILD[:150], "not_learning"), (MILD, "diverging")):
        [finding] = keeps_gradients(trained(values)).load().findings
        assert (finding.severity, finding.code) == ("warning", code)
        assert finding.summary.startswith("the gradients are never zeroed")


def test_the_rank_that_overflows_first_is_not_blamed():
    values = DIVERGING["overflows"]
    made = add(MadeUp(), "loss", LOSS, values, [0])
    add(made, "loss", LOSS, [*values[:-2], 1e30, math.nan], [1])
    overflow, rise, spike = keeps_gradients(made).load().findings
    assert [overflow.code, rise.code, spike.code] == ["non_finite", "diverging", "loss_spike"]
    for effect in (overflow, spike):
        assert effect.evidence[0].startswith("Cause: the gradients are never")
        assert (effect.ranks, effect.advice) == ([], rise.advice)


def test_an_overflow_right_after_a_jump_of_the_rate_names_it():
    made = add(trained([*MILD[:101], math.nan]), "lr", RATE, {0: 0.01, 100: 10})
    [finding] = made.load().findings
    assert "the learning rate jumped to 10 at step 100" in finding.evidence[0]


def test_one_ranks_spike_stands_before_the_rise_that_it_began():
    made = add(MadeUp(), "loss", LOSS, [*MILD[:200], 0.3, *[20] * 100], [0])
    add(made, "loss", LOSS, [*MILD[:200], 90, *[20] * 100], [1])
    assert made.alarms() == [("loss_spike", [1]), ("diverging", [])]


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("eval/BinaryAUROC", [0.5, 0.51, 0.49, 0.5, 0.5, 0.5], "stayed at chance"),
        ("val_loss", [1.2, 1.0, 1.1, 1.3, 1.5, 1.7], "got worse, from 1 to 1.7"),
        ("eval_accuracy", [0.8, 0.75, 0.7, 0.65, 0.6, 0.55], "got worse"),
        ("eval/auc", [0.5, 0.5, 0.6, 0.7, 0.7, 0.7], None),
        ("val_loss", [1.2, 1.0, 1.3, 0.9, 1.3, 1.2], None),  # noise
        ("val_acc", [0.5] * 6, None),  # its chance is not known
        ("eval/score", [6, 5, 4, 3, 2, 1], None),
        ("val_loss_scale", [1, 2, 3, 4, 5, 6], None),
    ],
)
def test_an_evaluation_that_falls_behind_is_a_note(name, values, words):
    made = add(trained(MILD[:120]), name, USER, {20 * n + 19: v for n, v in enumerate(values)})
    found = made.load().findings
    assert [(f.severity, f.code) for f in found] == ([("note", "not_learning")] if words else [])
    assert all(words in finding.summary for finding in found)

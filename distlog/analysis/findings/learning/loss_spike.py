"""loss_spike: one step's loss is far outside its own recent range."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.findings import counts, facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.metrics import Metric, MetricSeries, each_series, losses
from distlog.analysis.training.weights import histories
from distlog.events.metrics import WINDOW_STEPS, Window
from distlog.events.ranks import name_ranks
from distlog.merge.database import literal

_LEAST_VALUES, _RECENT_VALUES = 4, 64
_SETTLED_VALUES = 20  # with fewer, the recent range says little, and a spike must be far larger
_FAR = 10


class _Spike(NamedTuple):
    window: Window
    low: float  # this and the next are the recent range
    high: float
    rank: int
    last: Window  # of its series

    @property
    def step(self) -> int:
        return self.window.last_step


def find(record: Record) -> Iterator[Finding]:
    attempts = record.manifest.attempts
    for attempt in reversed(attempts):
        for loss in losses(record, attempt.number):
            parts = _passes_an_update(record, attempt.number)
            suspects = each_series(record, _may_have_a_spike(loss, parts))
            if spikes := [spike for series in suspects if (spike := _first_spike(series, parts))]:
                yield _finding(loss, spikes).of_attempt(attempt.number, len(attempts))


def _passes_an_update(record: Record, attempt: int) -> int:
    """Returns the passes of an update. A short last group raises the loss by up to this factor."""
    for (number, _), [history, *_] in record.derived(histories).items():
        if number == attempt:
            return max(math.ceil(history.steps_an_update or 1), 1)
    return 1


def _may_have_a_spike(loss: Metric, parts: int) -> str:
    """Picks the ranks in SQL. Any spike is positive, and over twice the recent values."""
    where = f"name = {literal(loss.name)} AND attempt = {loss.attempt}"
    return f"""{where} AND rank IN (
        SELECT rank FROM (
            SELECT rank, max, sum(count) OVER (PARTITION BY rank ORDER BY place) - count AS before
            FROM metrics WHERE {where} AND isfinite(value)
        ) QUALIFY before >= {_LEAST_VALUES} AND max / {parts} > greatest(0, 2 * max(max) OVER (
            PARTITION BY rank ORDER BY before::BIGINT
            RANGE BETWEEN {_RECENT_VALUES} PRECEDING AND 1 PRECEDING)))"""


def _first_spike(series: MetricSeries, parts: int) -> _Spike | None:
    recent: collections.deque[Window] = collections.deque()
    values, highest, high = 0, -math.inf, math.inf
    for window in series.windows:
        if not math.isfinite(window.mean):
            continue
        if values >= _LEAST_VALUES and window.max / parts > recent[-1].max:
            low, high = min(w.min for w in recent), max(w.max for w in recent)
            is_coarse = window.last_step - window.first_step >= WINDOW_STEPS
            if is_coarse:  # in so many steps the loss may have risen slowly
                high = max(high, window.mean)
            if _is_spike(window.max / parts, low, high, highest, values >= _SETTLED_VALUES):
                return _Spike(window, low, high, series.rank, series.windows[-1])
        recent.append(window)
        values, highest = values + window.values, max(highest, window.max)
        while values - recent[0].values >= _RECENT_VALUES:
            values -= recent.popleft().values
    return None


def _is_spike(value: float, low: float, high: float, highest: float, is_settled: bool) -> bool:
    """A noisy loss has hard batches, so its spike must also far exceed every earlier value."""
    excess, spread = value - high, high - low
    is_steady = is_settled and spread < abs(high) / 2
    if is_steady:
        return excess > max(abs(high), _FAR * spread)
    far = _FAR if is_settled else _FAR**2
    return excess > far * max(abs(high), spread) and value - highest > abs(highest) > 0


def _finding(loss: Metric, spikes: list[_Spike]) -> Finding:
    name, ranks = loss.name, len(loss.ranks)
    step = min(spike.step for spike in spikes)
    firsts = sorted((s for s in spikes if s.step == step), key=lambda spike: -spike.window.max)
    first, began_on = firsts[0], sorted(spike.rank for spike in firsts)
    is_everywhere = len(firsts) == ranks > 1
    evidence = [
        f"In the steps before, rank {first.rank}'s loss was between {first.low:.4g} and"
        f" {first.high:.4g}."
    ]
    if later := [spike for spike in spikes if spike.step > step]:
        reached = name_ranks(spike.rank for spike in later)
        evidence.append(
            f"From step {min(spike.step for spike in later)} the loss rose on {reached} too."
        )
    if first.last.first_step > step:
        evidence.append(f"The last loss was {first.last.mean:.4g}.")
    when = f"at step {step}"
    if first.window.first_step < step:
        when = f"between steps {first.window.first_step} and {step}"
    return Finding(
        code="loss_spike",
        severity=WARNING,
        ranks=[] if is_everywhere else began_on,
        step=step,
        summary=f"{'the ' if name == 'loss' else ''}{name} jumped to {first.window.max:.4g}"
        f" {when}, on {'all ranks at once' if is_everywhere else name_ranks(began_on)}.",
        evidence=evidence,
        advice="Look at the update before the spike, the learning rate and any change of the data."
        if is_everywhere
        else "Look at that rank's batch and its targets. Clipping the gradients limits the harm.",
    )


def _compared(record: Record) -> str:
    return f"no rank's loss jumped far above its recent values, in {counts.loss_steps(record)}"


_SCOPE = Scope((facts.trained_for(_LEAST_VALUES + 1),), _compared)
CHECK = Check(Stage.MODEL_QUALITY, find, {"loss_spike": _SCOPE})

"""loss_spike: one step's loss is far outside its own recent range."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.metrics import Series, by_name, losses
from distlog.analysis.training.weights import weight_checks
from distlog.events.metrics import WINDOW_STEPS, Window
from distlog.events.ranks import name_ranks

_LEAST_VALUES, _RECENT_VALUES = 4, 64
_SETTLED_VALUES = 20  # with fewer, the recent range says little, and a spike must be far larger
_FAR = 10


class _Spike(NamedTuple):
    window: Window
    low: float  # this and the next are the recent range
    high: float
    series: Series

    @property
    def step(self) -> int:
        return self.window.last_step


def find(record: Record) -> Iterator[Finding]:
    attempts = record.manifest.attempts
    for attempt in reversed(attempts):
        for name, own in by_name(losses(record, attempt.number)).items():
            parts = _passes_an_update(record, attempt.number)
            if spikes := [spike for series in own if (spike := _first_spike(series, parts))]:
                yield _finding(name, spikes, len(own)).of_attempt(attempt.number, len(attempts))


def _passes_an_update(record: Record, attempt: int) -> int:
    """A script divides its loss by this, and by less in an epoch's last, short group."""
    models = (own for (at, _), own in record.derived(weight_checks).items() if at == attempt)
    if not (checks := next(models, None)):
        return 1
    first, last = checks[min(checks)][0], checks[min(checks)][-1]
    updates = last.sums.updates - first.sums.updates
    return max(math.ceil((last.step - first.step) / updates), 1) if updates else 1


def _first_spike(series: Series, parts: int) -> _Spike | None:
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
                return _Spike(window, low, high, series)
        recent.append(window)
        values, highest = values + window.values, max(highest, window.max)
        while values - recent[0].values >= _RECENT_VALUES:
            values -= recent.popleft().values
    return None


def _is_spike(value: float, low: float, high: float, highest: float, is_settled: bool) -> bool:
    """A noisy loss has its hard batches, so there it must also beat all that came before."""
    excess, spread = value - high, high - low
    is_steady = is_settled and spread < abs(high) / 2
    if is_steady:
        return excess > max(abs(high), _FAR * spread)
    far = _FAR if is_settled else _FAR**2
    return excess > far * max(abs(high), spread) and value - highest > abs(highest) > 0


def _finding(name: str, spikes: list[_Spike], ranks: int) -> Finding:
    step = min(spike.step for spike in spikes)
    firsts = sorted((s for s in spikes if s.step == step), key=lambda spike: -spike.window.max)
    first, began_on = firsts[0], sorted(spike.series.rank for spike in firsts)
    is_everywhere = len(firsts) == ranks > 1
    after = [window.mean for window in first.series.windows if window.first_step > step]
    evidence = [f"In the steps before, it lay between {first.low:.4g} and {first.high:.4g} there."]
    if later := [spike for spike in spikes if spike.step > step]:
        reached = name_ranks(spike.series.rank for spike in later)
        evidence.append(f"From step {min(spike.step for spike in later)} it rose on {reached} too.")
    if after:
        evidence.append(f"It ended at {after[-1]:.4g}.")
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
        advice="Look at the update before it, the learning rate and any change of the data."
        if is_everywhere
        else "Look at that rank's batch and its targets. Clipping the gradients limits the harm.",
    )


CHECK = Check(Stage.MODEL_QUALITY, find, {"loss_spike": (facts.loss,)})

"""What differs between any two runs: their set-up, speed, memory and metrics."""

import itertools
import math
import statistics
from typing import Any

import msgspec

from distlog.analysis.layout import axes
from distlog.analysis.plans.diff import Change, changes
from distlog.analysis.record import Record
from distlog.analysis.timing import checkpoints, memory, settings, split, stretches
from distlog.analysis.timing.stretches import Stretch
from distlog.analysis.training.metrics import Spread, across_ranks, all_metrics
from distlog.analysis.training.steps import first_step
from distlog.events.codec import MAX_NUMBER
from distlog.events.job import Model, Start
from distlog.events.learning import Optimizer
from distlog.events.metrics import RATE, UNTIL_CHANGED
from distlog.events.setup import NodeSetup

_BLOCKS, _LEAST_STEPS = 8, 5
_LEAST_NOISE = 0.02  # two runs of one job differ by more than one run does from itself
_OTHER_BATCH = 0.02
_LAST_VALUES = 20
# These differ from run to run, and change nothing in one.
_OWN_TO_A_RUN = ("DISTLOG_DIR", "DISTLOG_NAME", "DISTLOG_UPLOAD", "DISTLOG_ALERT")


class Figure(msgspec.Struct, kw_only=True):
    name: str
    before: float | None
    after: float | None
    noise: float | None = None  # in the figure's own unit
    is_within_noise: bool | None = None
    # A metric is compared by its mean over these steps.
    first_step: int | None = None
    step: int | None = None


class Speed(msgspec.Struct, kw_only=True):
    per: str  # step, or sample where the runs' batches differ
    before_ms: float
    after_ms: float
    slower_by: float  # a share, and below 0 for faster
    noise: float  # likewise
    is_within_noise: bool

    def sentence(self, second_run: str = "B") -> str:
        way, amount = ("slower", "more") if self.slower_by > 0 else ("faster", "less")
        takes = f"{abs(self.slower_by):.1%} {amount} time"
        if self.slower_by >= 1:
            takes = f"{1 + self.slower_by:,.1f} times as long"
        verdict, side = f"On average, {second_run} is {way}", "beyond"
        if self.is_within_noise:
            verdict, side = f"{second_run} is not measurably {way}", "within"
        return (
            f"{verdict[0].upper()}{verdict[1:]}: each {self.per} takes {takes}, which is {side} the"
            f" runs' own noise of {self.noise:.1%}."
        )


class Comparison(msgspec.Struct, kw_only=True):
    setup: list[Change]
    not_compared: list[str]  # the configuration files, each with the reason
    speed: Speed | None  # None where a run has too few steps
    times: list[Figure]
    step_ms: list[Figure]  # the mean step's parts
    spent_ms: list[Figure]
    memory_bytes: list[Figure]  # the highest rank's peak
    metrics: list[Figure]


def compare(a: Record, b: Record) -> Comparison:
    """Compares the two runs' last attempts."""
    splits = split.of_last_attempt(a), split.of_last_attempt(b)
    names = ("median_step_ms", "p95_step_ms", "samples_per_second")
    divided = [
        one if stretches.is_divided(record) else split.Split(attempt=0, ranks=[], lines=[])
        for record, one in zip((a, b), splits, strict=True)
    ]
    in_files, not_compared = settings.compare_files(a, b)
    setups = _known_to_both(_setup(a), _setup(b))
    if "optimizer" in setups[0]:
        _use_base_rates(setups[0]["optimizer"], setups[1]["optimizer"], _is_mid_schedule(a, b))
    changed = [*in_files, *changes("", *setups)]
    return Comparison(
        setup=[change for change in changed if not settings.is_only_a_port(change)],
        not_compared=not_compared,
        speed=_speed(a, b),
        times=_figures(*({name: getattr(one, name) for name in names} for one in splits)),
        step_ms=_figures(*(one.step_ms for one in divided)),
        spent_ms=_figures(*(one.spent_ms for one in divided)),
        memory_bytes=_figures(_peaks(a), _peaks(b)),
        metrics=_metrics(a, b),
    )


def _last(record: Record) -> int:
    return record.manifest.attempts[-1].number


def _figures(before: dict[str, Any], after: dict[str, Any]) -> list[Figure]:
    found = (Figure(name=n, before=before.get(n), after=after.get(n)) for n in before | after)
    return [figure for figure in found if figure.before or figure.after]


def _peaks(record: Record) -> dict[str, int]:
    highest = memory.highest(memory.peaks(record, _last(record)))
    return {name: size for name, (size, _) in highest.items()}


def _setup(record: Record) -> dict[str, Any]:
    attempt = record.manifest.attempts[-1]
    start = next((event.data for event in record.typed(Start, attempt.number)), None)
    node = next((event.data for event in record.typed(NodeSetup, attempt.number)), None)
    origin = record.derived(checkpoints.origins).get(attempt.number)
    variables = (start.environment if start else {}) | (node.environment if node else {})
    optimizers = {
        e.data.name: dict(e.data.settings) for e in record.typed(Optimizer, attempt.number)
    }
    return {
        "arguments": _options(record.manifest.command[1:]),
        "world_size": attempt.world_size,
        "hosts": len(attempt.hosts),
        "launcher": attempt.launcher,
        "resumed_from": origin.path if origin else "(none)",
        "versions": record.manifest.versions,
        "imported": node
        and {k: v for k, v in node.versions.items() if k not in record.manifest.versions},
        "environment": {k: v for k, v in variables.items() if k not in _OWN_TO_A_RUN},
        "code": node and node.digests,
        "model": ", ".join(sorted({event.data.text for event in record.typed(Model)})),
        "optimizer": optimizers or None,
    }


def _is_mid_schedule(*records: Record) -> bool:
    """Says whether a resumed run's first rate may be only the position of its schedule."""
    is_resumed = any(_last(record) in record.derived(checkpoints.origins) for record in records)
    rates = (m for record in records for m in record.derived(all_metrics) if m.source == RATE)
    return is_resumed and any(rate.min < rate.max for rate in rates)


def _use_base_rates(a: dict[str, Any], b: dict[str, Any], is_mid_schedule: bool) -> None:
    """Replaces each optimizer's first rate by the rate that its schedule was given."""
    for name in a.keys() & b.keys():
        sides = a[name], b[name]
        bases = [side.pop("initial_lr", None) for side in sides]
        for side, base in zip(sides, bases, strict=True):
            if None not in bases:
                side["lr"] = base
            elif is_mid_schedule:  # the script sets each rate itself, so no base rate is known
                side.pop("lr", None)


def _known_to_both(a: dict[str, Any], b: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run of one rank, or of an earlier release, has less on record."""
    names = [name for name in a if a[name] is not None and b[name] is not None]
    return {name: a[name] for name in names}, {name: b[name] for name in names}


def _options(words: list[str]) -> dict[str, str]:
    """`--lr 0.1`, `--lr=0.1` and Hydra's `lr=0.1` by their names, and the other words together."""
    found: dict[str, list[str]] = {}
    awaiting = None
    for word in words:
        name, has_value, value = word.partition("=")
        is_option = word.startswith("-") and word.lstrip("-")[:1].isalpha()
        if is_option or has_value:
            found.setdefault(name, []).extend([value] if has_value else [])
            awaiting = None if has_value else name
        else:
            is_value = awaiting and not word.endswith(".py")
            found.setdefault(awaiting if awaiting and is_value else "positional", []).append(word)
            awaiting = None
    return {name: " ".join(values) or "(given)" for name, values in found.items()}


def _speed(a: Record, b: Record) -> Speed | None:
    paces = [_pace(record) for record in (a, b)]
    if not (paces[0] and paces[1]):
        return None
    (before, noise_a, batch_a), (after, noise_b, batch_b) = paces[0], paces[1]
    per = "step"
    if batch_a and batch_b and abs(batch_b / batch_a - 1) > _OTHER_BATCH:
        per, before, after = "sample", before / batch_a, after / batch_b
    slower_by, noise = after / before - 1, max(math.hypot(noise_a, noise_b), _LEAST_NOISE)
    return Speed(
        per=per,
        before_ms=before,
        after_ms=after,
        slower_by=slower_by,
        noise=noise,
        is_within_noise=max(after / before, before / after) - 1 <= noise,
    )


def _pace(record: Record) -> tuple[float, float, float] | None:
    """Returns the step in ms, its noise as a share, and all ranks' samples in a step."""
    _, lowest = next(stretches.steady(record, _last(record)), (0, []))
    steps = sum(one.steps for one in lowest)
    if steps < _LEAST_STEPS:
        return None
    # Means see a loader that stalls now and then. The middle ones leave out a single hiccup.
    means = _block_means(lowest, steps)
    middle = sorted(means)[len(means) // 4 : len(means) - len(means) // 4]
    if (step_ms := statistics.fmean(middle)) <= 0:
        return None
    # From one block to the next, so that a run which slows down is not taken for a noisy one.
    wander = statistics.median(abs(x - y) for x, y in itertools.pairwise(means))
    low, high = (stretches.step_quantile(lowest, share) or 0 for share in (0.25, 0.75))
    noise = max(wander, 2 * (high - low) / math.sqrt(steps)) / step_ms
    ranks = ((r, stretches.joined(steady)) for r, steady in stretches.steady(record, _last(record)))
    batch = axes.of_last_attempt(record).samples({r: one.samples / one.steps for r, one in ranks})
    return step_ms, noise, batch or 0


def _block_means(steady: list[Stretch], steps: int) -> list[float]:
    count = min(_BLOCKS, steps // 2)
    width, sums, begin = steps / count, [0.0] * count, 0
    for one in steady:
        for block in range(count):
            inside = min(begin + one.steps, (block + 1) * width) - max(begin, block * width)
            sums[block] += max(inside, 0) * one.stepping_ms / one.steps
        begin += one.steps
    return [total / width for total in sums]


def _metrics(a: Record, b: Record) -> list[Figure]:
    before, after = _curves(a), _curves(b)
    holds = {m.name: m.source in UNTIL_CHANGED for r in (b, a) for m in r.derived(all_metrics)}
    return [_metric(n, before.get(n, []), after.get(n, []), holds[n]) for n in before | after]


def _curves(record: Record) -> dict[str, list[Spread]]:
    """Returns the ranks' mean at each step of the last attempt, by metric."""
    attempt, metrics = _last(record), record.derived(all_metrics)
    curves = across_ranks(record, MAX_NUMBER, f"attempt = {attempt}")
    # A step that only set up the optimizer for a load says nothing of the resumed model.
    begun = first_step(record, attempt) if attempt in record.derived(checkpoints.origins) else 0
    own = {m.name: curves[m.name, attempt] for m in metrics if m.attempt == attempt}
    return {name: [s for s in curve if s.step >= begun] or curve for name, curve in own.items()}


def _metric(name: str, before: list[Spread], after: list[Spread], holds: bool) -> Figure:
    """Compares the last steps that both runs reached, or else each one's last values."""
    if holds:
        first, step, sides = None, None, [before[-1:], after[-1:]]
    elif before and after and _share_no_step(before, after):
        first, step, sides = None, None, [_tail(before), _tail(after)]
    else:
        first, step = _last_shared_steps([side for side in (before, after) if side])
        sides = [[s for s in side if first <= s.step <= step] for side in (before, after)]
    (old, noise_a), (new, noise_b) = map(_level, sides)
    figure = Figure(name=name, before=old, after=new, first_step=first, step=step)
    if old is not None and new is not None and math.isfinite(noise_a + noise_b + old + new):
        figure.noise = math.hypot(noise_a, noise_b)
        figure.is_within_noise = abs(new - old) <= figure.noise
    return figure


def _share_no_step(*curves: list[Spread]) -> bool:
    """One run goes on where the other ended."""
    return max(curve[0].first_step for curve in curves) > min(curve[-1].step for curve in curves)


def _tail(curve: list[Spread]) -> list[Spread]:
    """Returns the last quarter, up to 20 values."""
    return curve[-min(max(len(curve) // 4, 1), _LAST_VALUES) :]


def _last_shared_steps(curves: list[list[Spread]]) -> tuple[int, int]:
    """Returns a first and a last step that hold each curve's tail."""
    last = min(curve[-1].step for curve in curves)
    reached = [[spread for spread in curve if spread.step <= last] for curve in curves]
    reached = [curve for curve in reached if curve]
    tails = (_tail(curve)[0] for curve in reached)
    begun = max(curve[0].first_step for curve in reached)  # a resumed run begins late
    return max(min(tail.first_step for tail in tails), begun), last


def _level(spreads: list[Spread]) -> tuple[float | None, float]:
    """Returns the mean over the steps, and twice its standard error."""
    if not spreads:
        return None, 0
    steps = [max(spread.last_step - spread.first_step, 0) + 1 for spread in spreads]
    mean = sum(spread.mean * n for spread, n in zip(spreads, steps, strict=True)) / sum(steps)
    jumps = [abs(x.mean - y.mean) for x, y in itertools.pairwise(spreads)]
    return mean, 2 * sum(jumps) / len(jumps) / math.sqrt(len(spreads)) if jumps else 0

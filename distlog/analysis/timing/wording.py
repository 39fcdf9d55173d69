"""The same words for times, memory and checkpoints in the terminal and in the report."""

from collections.abc import Callable, Mapping

from distlog.analysis.layout import traffic
from distlog.analysis.layout.throughput import Throughput
from distlog.analysis.layout.traffic import AxisCost
from distlog.analysis.timing import memory
from distlog.analysis.timing.comparing import Comparison, Figure
from distlog.analysis.timing.goodput import KEPT, Goodput
from distlog.analysis.timing.lost_time import NAMES, Cause, LostTime
from distlog.analysis.timing.split import PAUSES, Split
from distlog.analysis.wording import count, duration, metric_value, number, size
from distlog.events.ranks import name_ranks

UNDIVIDED = "An earlier release recorded this run, and did not divide its time."
_NAMED_RANGES = 4  # of the ranks that were waited for
_TIMES = {"median_step_ms": "median step", "p95_step_ms": "95th percentile"}


def span(ms: float | None) -> str:
    if ms is None:
        return "-"
    return f"{number(ms)} ms" if ms < 1000 else duration(ms / 1000)


def shares(spent: Mapping[str, float]) -> str:
    """The largest first, and none that rounds to nothing."""
    total = sum(spent.values())
    parts = sorted(spent.items(), key=lambda part: -part[1])
    return ", ".join(
        f"{name.replace('_', ' ')} {ms / total:.0%}" for name, ms in parts if ms > total * 0.005
    )


def pace(split: Split) -> str:
    if split.median_step_ms is None:
        return ""
    text = f"{span(split.median_step_ms)} median, {span(split.p95_step_ms)} 95th percentile"
    rate = split.samples_per_second
    return f"{text}, {number(rate)} samples a second" if rate else text


def lost_title(lost: LostTime) -> str:
    return f"Lost time in the mean step of {span(lost.step_ms)}"


def lost_row(cause: Cause) -> list[str]:
    """Gives the cause, its share of the step, the step without it, and whom the others awaited."""
    ranks = name_ranks(cause.ranks) if cause.ranks else ""
    if ranks.count(",") >= _NAMED_RANGES:
        ranks = count(len(cause.ranks), "rank")
    return [NAMES[cause.cause], f"{cause.share_of_step:.0%}", span(cause.step_without_ms), ranks]


def batch(rates: Throughput) -> str:
    amounts = {"samples": rates.samples_per_step, "tokens": rates.tokens_per_step}
    return " and ".join(f"{number(amount)} {name}" for name, amount in amounts.items() if amount)


def tokens(rates: Throughput) -> str:
    texts = [f"{number(rates.tokens_per_second)} a second"] if rates.tokens_per_second else []
    return ", ".join([*texts, f"{rates.tokens_seen:,} seen"]) if rates.tokens_seen else ""


def utilisation(rates: Throughput) -> str:
    return f"about {rates.mfu:.1%}, estimated as {rates.mfu_formula}" if rates.mfu else ""


def rates(found: Throughput) -> list[tuple[str, str]]:
    return [("batch", batch(found)), ("tokens", tokens(found)), ("MFU", utilisation(found))]


def axis_row(cost: AxisCost) -> list[str]:
    """Gives the axis, its ranks, the wait in a step, that wait's share, and the bytes."""
    waited = [span(cost.waited_ms_per_step), f"{cost.share_of_step:.1%}"]
    return [cost.axis, str(cost.size or "-"), *waited, size(cost.bytes_per_step)]


def bubble(costs: list[AxisCost]) -> str:
    if (share := traffic.bubble(costs)) is None:
        return ""
    return f"The pipeline's bubble takes {share:.0%} of the mean stage's step."


def kept(goodput: Goodput) -> str:
    rest = {name: ms for name, ms in goodput.spent_ms.items() if ms > goodput.wall_ms / 200}
    rest.pop(KEPT, None)
    parts = sorted(rest.items(), key=lambda part: -part[1])
    listed = ", ".join(f"{name.replace('_', ' ')} {span(ms)}" for name, ms in parts)
    text = f"{goodput.kept_share:.0%} of {span(goodput.wall_ms)} went into steps that were kept."
    return " ".join([text, *([f"The rest: {listed}."] if listed else []), *goodput.assumed])


def peak_memory(peaks: list[memory.Peaks]) -> str:
    texts = []
    for name, (peak, of) in memory.highest(peaks).items():
        limits = {
            "host": f" of the {of.limited_by}'s {size(of.limit_bytes)}",
            "CUDA reserved": f" of {size(of.cuda_limit_bytes)}" if of.cuda_limit_bytes else "",
        }
        texts.append(f"{name} {size(peak)}{limits.get(name, '')} (rank {of.rank})")
    return ", ".join(texts)


def compared(comparison: Comparison) -> dict[str, list[list[str]]]:
    """By subject, rows of a name, A, B and the change."""

    def row(name: str, figure: Figure, show: Callable[[float | None], str]) -> list[str]:
        return [name, show(figure.before), show(figure.after), _change(figure)]

    times = [
        row(_TIMES[f.name], f, span) if f.name in _TIMES else row("samples a second", f, number)
        for f in comparison.times
    ]
    return {
        "Speed": [
            *times,
            *(row(f"{f.name} in a step", f, span) for f in comparison.step_ms),
            *(row(f"{f.name} in all", f, span) for f in comparison.spent_ms if f.name in PAUSES),
        ],
        "Peak": [row(f"{f.name} memory", f, size) for f in comparison.memory_bytes],
        "Metrics": [row(_metric_name(f), f, metric_value) for f in comparison.metrics],
    }


def _metric_name(figure: Figure) -> str:
    if figure.step is None:
        return figure.name
    if figure.first_step == figure.step:
        return f"{figure.name} at step {figure.step}"
    return f"{figure.name}, mean of steps {figure.first_step}-{figure.step}"


def _change(figure: Figure) -> str:
    if not figure.before or figure.after is None or figure.before == figure.after:
        return ""
    share = (figure.after - figure.before) / abs(figure.before)
    text = f"{share:+.1%}" if abs(share) < 9 else f"{figure.after / figure.before:,.0f}x"
    return f"{text}, within noise" if figure.is_within_noise else text

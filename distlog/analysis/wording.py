"""Numbers and lists as people read them."""

import collections
import signal
from collections.abc import Iterable, Mapping

from distlog.events.amounts import byte_unit as byte_unit
from distlog.events.amounts import duration as duration
from distlog.events.amounts import size as size
from distlog.events.ranks import name_ranks


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def metric_value(value: float | None) -> str:
    """Gives four digits, or all before the point, so that a large counter is seen to rise."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e13 else f"{value:.4g}"


def agreeing(ranks: Iterable[int], of_one: str, of_several: str) -> str:
    """Names the ranks, with the words that agree with their number."""
    unique = set(ranks)
    return f"{name_ranks(unique)} {of_one if len(unique) == 1 else of_several}"


def count(amount: int, noun: str) -> str:
    if amount == 1:
        return f"1 {noun}"
    return f"{amount:,} {noun}{'es' if noun.endswith(('batch', 'pass')) else 's'}"


def listing(names: Iterable[str], most: int = 4) -> str:
    items = list(names)
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join([", ".join(items[:-1]), items[-1]]) if len(items) > 1 else "".join(items)


def at_step(step: int | None) -> str:
    return "before the first step" if step is None else f"at step {step}"


def signal_name(code: int) -> str:
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"


def exit_codes(codes: Mapping[int, int | None]) -> str:
    by_ending = collections.defaultdict(list)
    for rank, code in codes.items():
        ending = "unknown" if code is None else signal_name(code) if code < 0 else str(code)
        by_ending[ending].append(rank)
    return "; ".join(f"{ending} on {name_ranks(ranks)}" for ending, ranks in by_ending.items())

"""Numbers and lists as people read them."""

import signal
from collections.abc import Iterable


def size(count: float | None) -> str:
    if count is None:
        return "-"
    for unit, scale in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if abs(count) >= 1 << scale:
            return f"{count / (1 << scale):.1f} {unit}"
    return f"{count:.0f} B"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def listing(names: Iterable[str], most: int = 4) -> str:
    items = list(names)
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join([", ".join(items[:-1]), items[-1]]) if len(items) > 1 else "".join(items)


def at_step(step: int | None) -> str:
    return "before the first step" if step is None else f"at step {step}"


def signal_name(code: int) -> str:
    names = {member.value: member.name for member in signal.Signals}
    return names.get(-code, f"signal {-code}")

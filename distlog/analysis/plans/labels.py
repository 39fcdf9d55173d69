"""Names tables for a reader. Several modules may each have a table of one name."""

import collections
from collections.abc import Iterable

from distlog.analysis.plans.shapes import Key


def labels(keys: Iterable[Key]) -> dict[Key, str]:
    """Puts the end of its module's path before each name that repeats."""
    modules = collections.defaultdict(list)
    for module, name in dict.fromkeys(keys):
        modules[name].append(module)
    return {
        (module, name): _label(module, name, namesakes)
        for name, namesakes in modules.items()
        for module in namesakes
    }


def _label(module: str, name: str, namesakes: list[str]) -> str:
    parts = [*filter(None, module.split(".")), name]
    others = [(other, name) for other in namesakes if other != module]
    for start in reversed(range(len(parts))):
        label = ".".join(parts[start:])
        is_only_an_index = start < len(parts) - 1 and parts[start].isdigit()
        if not is_only_an_index and not any(is_called(other, label) for other in others):
            return label
    return ".".join(parts)


def is_called(key: Key, label: str) -> bool:
    return f".{'.'.join(key)}".endswith(f".{label}")

"""Which ranks to name when they fall into sides."""

from collections.abc import Collection, Iterable


def minority(sides: Iterable[Collection[int]]) -> list[int]:
    """All but the largest side. With no largest, the record cannot say which was meant."""
    most, *others = sorted(sides, key=len, reverse=True)
    is_tie = others and len(most) == len(others[0])
    return sorted(set().union(*others, most if is_tie else ()))

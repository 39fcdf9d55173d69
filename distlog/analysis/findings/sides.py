"""Decides which ranks to name when they fall into sides."""

from collections.abc import Collection, Iterable


def minority(sides: Iterable[Collection[int]]) -> list[int]:
    """Returns all ranks outside the largest side.

    In a tie none can be cleared, so all are named.
    """
    most, *others = sorted(sides, key=len, reverse=True)
    is_tie = others and len(most) == len(others[0])
    return sorted(set().union(*others, most if is_tie else ()))

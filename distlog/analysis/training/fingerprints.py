"""Compares a resumed job's tensors with those of the job that saved, piece by piece or whole."""

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

from distlog.events.resuming import Fingerprint, sampled_rows

Figures = tuple[str, str]  # a sum and a norm, without the digits that the order of adding changes


def _figures(total: float, norm: float) -> Figures:
    return f"{total + 0.0:.9g}", f"{norm:.9g}"


_ZERO = _figures(0, 0)


class Tensor:
    """What the ranks recorded of one tensor. Replicas of a piece may differ."""

    def __init__(self, first: Fingerprint) -> None:
        self.shape, self.bits = first.shape, first.bits
        self.pieces: dict[str, dict[Figures, list[int]]] = collections.defaultdict(dict)
        self.parts: dict[str, Fingerprint] = {}  # the pieces that add up

    def add(self, one: Fingerprint, ranks: list[int]) -> None:
        self.pieces[one.piece].setdefault(_figures(one.sum, one.norm), []).extend(ranks)
        if one.samples:
            self.parts.setdefault(one.piece, one)

    @property
    def whole(self) -> Figures | None:
        """It is None unless every sample was recorded."""
        parts = self.parts.values()
        if sum(one.samples for one in parts) != len(sampled_rows(max(self.shape, default=0))):
            return None
        return _figures(sum(one.sum for one in parts), math.hypot(*(one.norm for one in parts)))

    @property
    def figures(self) -> set[Figures]:
        """Those of each piece and of the whole, except zeros, which may come from anywhere."""
        of_pieces = {one for replicas in self.pieces.values() for one in replicas}
        return (of_pieces | {self.whole or _ZERO}) - {_ZERO}


Tensors = dict[tuple[str, tuple[int, ...]], Tensor]  # by name and shape


def gathered(recorded: Iterable[tuple[list[Fingerprint], list[int]]]) -> Tensors:
    """Takes each event's fingerprints with its ranks."""
    tensors: Tensors = {}
    for fingerprints, ranks in recorded:
        for one in fingerprints:
            tensors.setdefault((one.name, tuple(one.shape)), Tensor(one)).add(one, ranks)
    return tensors


class Change(NamedTuple):
    name: str
    ranks: list[int]  # those that hold other values, if there are some that do not
    is_zero: bool  # where it has changed
    saved: Tensor


class Comparison(NamedTuple):
    equal: list[str]
    changes: list[Change]
    filled: int  # of the equal ones, those that are not zero

    @property
    def count(self) -> int:
        return len(self.equal) + len(self.changes)


def compare(saved: Tensors, now: Tensors, loaded: set[Figures]) -> Comparison:
    """Values that were `loaded` are no change: a job may save an average or a rounded copy."""
    equal, changes, filled = [], [], 0
    for (name, shape), tensor in now.items():
        before = saved.get((name, shape))
        if not before or before.bits != tensor.bits:
            continue
        if (others := _other_values(before, tensor, loaded)) is None:
            continue
        if others:
            is_partly_kept = tensor.figures & before.figures - {figures for figures, _ in others}
            ranks = sorted({rank for _, ranks in others for rank in ranks if is_partly_kept})
            changes.append(Change(name, ranks, all(one == _ZERO for one, _ in others), before))
        else:
            equal.append(name)
            filled += bool(tensor.figures & before.figures)
    return Comparison(equal, changes, filled)


def _other_values(
    before: Tensor, now: Tensor, loaded: set[Figures]
) -> list[tuple[Figures, list[int]]] | None:
    """Returns None where no piece of the two can be compared."""
    others, is_compared = [], False
    whole, earlier_whole = now.whole, before.whole
    for piece, replicas in now.pieces.items():
        for figures, ranks in replicas.items():
            in_whole = whole if piece in now.parts and len(replicas) == 1 else None
            if figures in loaded or in_whole in loaded:
                is_equal = True
            elif piece in before.pieces:
                is_equal = figures in before.pieces[piece]
            elif in_whole and earlier_whole:
                is_equal = in_whole == earlier_whole
            elif piece in now.parts and not piece and earlier_whole:
                is_equal = figures == earlier_whole
            elif now.shape == [1] and figures == _ZERO:  # a counter, under another plan
                is_equal = not before.figures
            else:
                continue
            is_compared = True
            if not is_equal:
                others.append((figures, ranks))
    return others if is_compared else None

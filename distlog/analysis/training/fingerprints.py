"""Compares a resumed job's tensors with those of the job that saved, piece by piece or whole."""

import collections
import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from distlog.events.resuming import Fingerprint, sampled_rows

Figures = tuple[str, str]  # a sum and a norm, without the digits that the order of adding changes


def _figures(total: float, norm: float) -> Figures:
    return f"{total + 0.0:.9g}", f"{norm:.9g}"


_ZERO = _figures(0, 0)
BF16_ROUNDING = 2**-8  # the most that saving a value as bfloat16 changes it, as a share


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
        """The figures of the whole tensor, or None unless every sample was recorded."""
        parts = self.parts.values()
        if sum(one.samples for one in parts) != len(sampled_rows(max(self.shape, default=0))):
            return None
        return _figures(sum(one.sum for one in parts), math.hypot(*(one.norm for one in parts)))

    @property
    def figures(self) -> set[Figures]:
        """The figures of each piece and of the whole, except zeros, which any tensor may hold."""
        of_pieces = {one for replicas in self.pieces.values() for one in replicas}
        return (of_pieces | {self.whole or _ZERO}) - {_ZERO}

    def matches(self, figures: Figures, candidates: Collection[Figures], rounding: float) -> bool:
        """Says whether rounding this tensor's values can turn any candidate into these figures."""
        if figures in candidates or not rounding:
            return figures in candidates
        total, norm = map(float, figures)
        samples = len(sampled_rows(max(self.shape, default=1)))
        # The magnitudes of n values add up to at most sqrt(n) times their norm.
        return any(
            abs(norm - float(other_norm)) <= rounding * norm
            and abs(total - float(other_total)) <= rounding * norm * math.sqrt(samples)
            for other_total, other_norm in candidates
        )


Tensors = dict[tuple[str, tuple[int, ...]], Tensor]  # by name and shape


def gathered(recorded: Iterable[tuple[list[Fingerprint], list[int]]]) -> Tensors:
    """Takes each event's fingerprints with its ranks."""
    tensors: Tensors = {}
    for fingerprints, ranks in recorded:
        for one in fingerprints:
            tensors.setdefault((one.name, tuple(one.shape)), Tensor(one)).add(one, ranks)
    return tensors


class TensorChange(NamedTuple):
    name: str
    ranks: list[int]  # those that hold other values, if there are some that do not
    is_zero: bool  # where it has changed
    saved: Tensor


class StateComparison(NamedTuple):
    equal: list[str]
    changes: list[TensorChange]
    filled: int  # of the equal ones, those that are not zero

    @property
    def compared(self) -> int:
        return len(self.equal) + len(self.changes)


class _Piece(NamedTuple):
    figures: Figures
    ranks: list[int]
    is_equal: bool


def compare(
    saved: Tensors, now: Tensors, loaded: set[Figures], rounding: float = 0
) -> StateComparison:
    """Values that were `loaded` are no change: a job may save an average or a rounded copy.

    Each value may also have changed by the share `rounding`.
    """
    equal, changes, filled = [], [], 0
    for (name, shape), tensor in now.items():
        before = saved.get((name, shape))
        if not before or before.bits != tensor.bits:
            continue
        pieces = list(_compared_pieces(before, tensor, loaded, rounding))
        if others := [piece for piece in pieces if not piece.is_equal]:
            is_partly_kept = any(piece.is_equal and piece.figures != _ZERO for piece in pieces)
            ranks = sorted({rank for piece in others for rank in piece.ranks if is_partly_kept})
            is_zero = all(piece.figures == _ZERO for piece in others)
            changes.append(TensorChange(name, ranks, is_zero, before))
        elif pieces:
            equal.append(name)
            filled += any(before.matches(one, before.figures, rounding) for one in tensor.figures)
    return StateComparison(equal, changes, filled)


def _compared_pieces(
    before: Tensor, now: Tensor, loaded: set[Figures], rounding: float
) -> Iterator[_Piece]:
    whole, earlier_whole = now.whole, before.whole
    for piece, replicas in now.pieces.items():
        adds_up = piece in now.parts and len(replicas) == 1
        for figures, ranks in replicas.items():
            total = figures if not piece else whole if adds_up else None
            if total in loaded:
                yield _Piece(figures, ranks, True)
            elif piece in before.pieces:
                # A rank may have loaded another rank's shard.
                is_misplaced = piece in now.parts and figures in before.figures
                is_loaded = figures in loaded and not is_misplaced
                is_kept = before.matches(figures, before.pieces[piece], rounding)
                yield _Piece(figures, ranks, is_kept or is_loaded)
            elif figures in loaded:
                yield _Piece(figures, ranks, True)
            elif total and earlier_whole:
                yield _Piece(figures, ranks, before.matches(total, [earlier_whole], rounding))
            elif now.shape == [1] and figures == _ZERO:  # a counter, under another plan
                yield _Piece(figures, ranks, not before.figures)

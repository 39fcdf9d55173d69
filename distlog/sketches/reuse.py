"""Estimates the misses of an LRU cache by its size, from all lookups of a sample of the ids.

A lookup misses if more other ids were looked up since its id's last lookup than the cache has
rows. Among one id in N, that number is N times smaller (Waldspurger et al., FAST 2015). Fixed
memory limits the largest cache, and a thin sample the smallest, so several samples run together.
"""

import math

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
THINNING = 16  # each level samples one in so many of the ids of the level before
LEVELS = 4
_DEPTH = 8192  # the sampled ids that a level remembers
_AS_GOOD_AS_THE_COUNT = 6000  # a sample of so many ids errs as much as the HyperLogLog does
_PLACE_BITS = 15  # enough for the remembered ids and twice as many new lookups
# Cache sizes in sampled ids, four to a doubling. A smaller one holds too few of them to tell.
_SIZES = np.unique(np.round(2 ** np.arange(5, 13.1, 0.25)).astype(np.int64))


def highest_sampled_hash(one_in: int) -> int:
    """Ids with a hash below this are sampled. Id 0, which often pads, hashes to 0 and never is."""
    return (1 << 64) // one_in - (1 << 63)


class _Level:
    def __init__(self, one_in: int) -> None:
        self.one_in = one_in
        self.ids = np.empty(0, np.int64)  # as hashes, the least recently used first
        self.lookups = np.empty(0, np.float32)  # of each of those
        self.has_forgotten = False
        self.misses = np.zeros(len(_SIZES), np.int64)

    def add(self, hashes: Ints) -> None:
        known = len(self.ids)
        stream = np.concatenate([self.ids, hashes >> _PLACE_BITS])
        # With its place in the low bits, a plain sort is a stable one, and much quicker.
        keys = np.sort(stream << _PLACE_BITS | np.arange(len(stream)))
        order, sorted_ids = keys & ((1 << _PLACE_BITS) - 1), keys >> _PLACE_BITS
        is_repeat = np.concatenate([[False], sorted_ids[1:] == sorted_ids[:-1]])
        previous = np.full(len(stream), -1)
        previous[order[is_repeat]] = order[np.flatnonzero(is_repeat) - 1]
        self._count_misses(previous[known:], known)
        weights = np.concatenate([self.lookups, np.ones(len(hashes))])
        starts = np.flatnonzero(~is_repeat)
        lookups = np.add.reduceat(weights[order], starts)
        last_use = order[np.append(starts[1:], len(stream)) - 1]
        kept = np.argsort(last_use)[-_DEPTH:]
        self.has_forgotten |= len(starts) > _DEPTH
        self.ids, self.lookups = stream[last_use[kept]], lookups[kept].astype(np.float32)

    def _count_misses(self, previous: Ints, known: int) -> None:
        # Of the lookups between an id's two, those count whose own previous one lies before both.
        is_reuse = previous >= 0
        firsts_before, reused = np.cumsum(~is_reuse)[is_reuse], previous[is_reuse]
        between = known + firsts_before + _smaller_before(reused) - (reused + 1)
        self.misses += len(previous) - np.searchsorted(np.sort(between), _SIZES)


def _smaller_before(values: Ints) -> Ints:
    """Counts, for each of these distinct values, how many earlier ones are smaller."""
    size = len(values)
    width = max(math.isqrt(size), 1)
    blocks = -(-size // width)
    by_value = np.concatenate([np.argsort(values), np.arange(size, blocks * width)])
    ranks = np.empty_like(by_value)
    ranks[by_value] = np.arange(len(ranks))
    # In a grid of blocks of places by blocks of ranks, the whole cells add up. Those that share
    # the value's block of places, or else its block of ranks, are compared one by one.
    row, column = np.arange(len(ranks)) // width, ranks // width
    cells = np.bincount((row + 1) * (blocks + 1) + column + 1, minlength=(blocks + 1) ** 2)
    counts = cells.reshape(blocks + 1, -1).cumsum(0).cumsum(1)[row, column]
    counts += _smaller_in_each_row(ranks.reshape(blocks, width))
    counts[by_value] += _smaller_in_each_row(row[by_value].reshape(blocks, width))
    return counts[:size]


def _smaller_in_each_row(values: Ints) -> Ints:
    columns = values.T.astype(np.int16, order="C")
    counts = np.zeros(columns.shape, np.uint8)
    for place in range(len(columns) - 1):
        counts[place + 1 :] += (columns[place] < columns[place + 1 :]).view(np.uint8)
    return counts.T.ravel().astype(np.int64)


class Reuse:
    def __init__(self, first_level: int = 0) -> None:
        self._levels = [_Level(THINNING ** (n + 1)) for n in range(first_level, LEVELS)]

    def add(self, hashes: Ints) -> None:
        for level in self._levels:
            sampled = hashes[hashes < highest_sampled_hash(level.one_in)]
            for start in range(0, len(sampled), 2 * _DEPTH):  # counting takes size ** 1.5
                level.add(sampled[start : start + 2 * _DEPTH])

    def _scale(self, level: _Level, distinct: float) -> float:
        """Returns how many real ids each sampled id stands for. Chance moves that off `one_in`."""
        if level.has_forgotten:
            return level.one_in
        # The count of distinct ids has an error too, as large as a sample of so many ids has.
        trust = _AS_GOOD_AS_THE_COUNT / (_AS_GOOD_AS_THE_COUNT + len(level.ids))
        return trust * distinct / max(len(level.ids), 1) + (1 - trust) * level.one_in

    def misses(self, distinct: float, lookups: int) -> list[tuple[int, int]]:
        """Returns pairs of cache rows and missed lookups, up to the cache that holds every id."""
        points: list[tuple[float, float]] = []
        for level in self._levels:
            scale, covered = self._scale(level, distinct), points[-1][0] if points else 0
            points += [
                (rows * scale, missed * scale)
                for rows, missed in zip(_SIZES.tolist(), level.misses.tolist(), strict=True)
                if covered < rows * scale < distinct
            ]
            if not level.has_forgotten:
                break
        # A larger cache never misses more, and each id's first lookup always does.
        missed = np.minimum.accumulate([lookups, *(point[1] for point in points)])[1:]
        return [
            *((round(p[0]), round(max(m, distinct))) for p, m in zip(points, missed, strict=True)),
            (round(distinct), round(distinct)),
        ]

    def by_lookups(self, distinct: float) -> list[tuple[float, float]]:
        """Returns pairs of lookups per id and number of such ids, in steps of a half doubling."""
        whole = (level for level in self._levels if not level.has_forgotten)
        level = next(whole, self._levels[-1])
        if len(level.ids) < _SIZES[0]:  # too few to stand for the others
            return []
        steps = (2 * np.log2(level.lookups)).astype(np.int64)
        ids, lookups = np.bincount(steps), np.bincount(steps, level.lookups)
        scale = distinct / max(len(level.ids), 1)
        return [
            (round(total / count, 2), round(count * scale, 2))
            for count, total in zip(ids.tolist(), lookups.tolist(), strict=True)
            if count
        ]

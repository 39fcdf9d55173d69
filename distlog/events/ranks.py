"""Rank sets, written as ranges: 0-3,8."""

import functools
import re
from collections.abc import Iterable

# A run has at most so many ranks, twice as many as the largest jobs. More is taken for damage.
MAX_RANK = 1 << 18
_QUOTED_CHARACTERS = 60


def format_ranks(ranks: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return ",".join(f"{low}-{high}" if high > low else str(low) for low, high in spans)


@functools.lru_cache(256)
def rank_spans(text: str) -> tuple[tuple[int, int], ...]:
    """Returns the first and last rank of each range, in order, or raises ValueError."""
    spans = []
    tight = "-".join(piece.strip() for piece in text.strip(" ,[]").split("-"))
    for part in re.split(r"[,\s]+", tight):
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{text[:_QUOTED_CHARACTERS]!r} is not a set of ranks such as 0-3,8")
        first, last = int(match[1]), int(match[2] or match[1])
        if last >= MAX_RANK:
            raise ValueError(f"rank {last} is not between 0 and {MAX_RANK - 1:,}")
        spans.append((first, last))
    return tuple(sorted(spans))


def parse_ranks(text: str) -> list[int]:
    ranks: list[int] = []
    for first, last in rank_spans(text):
        ranks += range(max(first, ranks[-1] + 1) if ranks else first, last + 1)
    return ranks


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1' or 'ranks 0-3,8', cut short when the set is scattered."""
    unique = set(ranks)
    spans = format_ranks(unique).split(",")
    if len(spans) > 8:
        return f"{len(unique)} ranks ({','.join(spans[:6])},...)"
    return f"rank{'' if len(unique) == 1 else 's'} {','.join(spans)}"

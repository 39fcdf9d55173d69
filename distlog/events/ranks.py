"""Rank sets, written as ranges: 0-3,8."""

import re
from collections.abc import Iterable

MAX_RANK = 1 << 20


def format_ranks(ranks: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return ",".join(f"{low}-{high}" if high > low else str(low) for low, high in spans)


def parse_ranks(text: str) -> list[int]:
    ranks: set[int] = set()
    for part in re.split(r"[,\s]+", re.sub(r"\s*-\s*", "-", text.strip(" ,[]"))):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < MAX_RANK:
            raise ValueError(f"{text!r} is not a set of ranks such as 0-3,8")
        ranks.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(ranks)


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1' or 'ranks 0-3,8', cut short when the set is scattered."""
    unique = set(ranks)
    spans = format_ranks(unique).split(",")
    if len(spans) > 8:
        return f"{len(unique)} ranks ({','.join(spans[:6])},...)"
    return f"rank{'' if len(unique) == 1 else 's'} {','.join(spans)}"

"""Sets of ranks as text. Users read ranges: 0-3,8. Events may also hold strides: 0-1/8x4.

A stride repeats what stands before it: 0-1/8x4 is ranks 0-1, every 8 ranks, 4 times in all.
"""

import functools
import re
from collections.abc import Iterable

# A run has at most so many ranks, twice as many as the largest jobs. More is taken for damage.
MAX_RANK = 1 << 18
_QUOTED_CHARACTERS = 60
_PLAIN_CHARACTERS = 60  # a set that is no longer than this as ranges is stored as users read it
_PART = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?((?:/\d{1,18}x\d{1,18})*)")
_TIGHT = re.compile(r"[\d/x-]+(?:,[\d/x-]+)*")
_Block = tuple[int, int, str]  # the first rank, the length of its range, and its strides as text


def format_ranks(ranks: Iterable[int]) -> str:
    return _text(_ranges(ranks))


def encode_ranks(ranks: Iterable[int]) -> str:
    """Returns the form for events, which is short for any group of a mesh, whatever its size."""
    blocks = _ranges(ranks)
    plain = _text(blocks)
    if len(plain) <= _PLAIN_CHARACTERS:
        return plain
    while len(folded := _fold_repeats(blocks)) < len(blocks):
        blocks = folded
    return min(plain, _text(blocks), key=len)


def _ranges(ranks: Iterable[int]) -> list[_Block]:
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return [(first, last - first + 1, "") for first, last in spans]


def _fold_repeats(blocks: list[_Block]) -> list[_Block]:
    """Turns each run of equal blocks at equal distances into one block with a further stride."""
    runs: list[list[_Block]] = []
    for block in blocks:
        if runs and _continues(runs[-1], block):
            runs[-1].append(block)
        else:
            runs.append([block])
    folded = []
    for run in runs:
        first, length, strides = run[0]
        if len(run) > 1:
            strides += f"/{run[1][0] - first}x{len(run)}"
        folded.append((first, length, strides))
    return folded


def _continues(run: list[_Block], block: _Block) -> bool:
    is_in_step = len(run) == 1 or block[0] - run[-1][0] == run[1][0] - run[0][0]
    return is_in_step and block[1:] == run[0][1:]


def _text(blocks: list[_Block]) -> str:
    return ",".join(
        f"{first}-{first + length - 1}{strides}" if length > 1 else f"{first}{strides}"
        for first, length, strides in blocks
    )


@functools.lru_cache(256)
def rank_spans(text: str) -> tuple[tuple[int, int], ...]:
    """Returns the first and last rank of each range, in order, or raises ValueError."""
    spans: list[tuple[int, int]] = []
    for part in _parts(text):
        if not (match := _PART.fullmatch(part)):
            raise _no_set(text)
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise _no_set(text)
        _check_rank(last)
        block = [(first, last)]
        for repeat in match[3].split("/")[1:]:
            stride, times = map(int, repeat.split("x"))
            overlaps = stride <= block[-1][1] - block[0][0]
            if overlaps or times < 2 or len(spans) > MAX_RANK:
                raise _no_set(text)
            _check_rank(block[-1][1] + stride * (times - 1))
            shifts = range(0, stride * times, stride)
            block = [(first + shift, last + shift) for shift in shifts for first, last in block]
        spans += block
    return tuple(sorted(spans))


def _parts(text: str) -> list[str]:
    if _TIGHT.fullmatch(text):  # as in events, of which there may be millions
        return text.split(",")
    return re.split(r"[,\s]+", "-".join(piece.strip() for piece in text.strip(" ,[]").split("-")))


def _no_set(text: str) -> ValueError:
    return ValueError(f"{text[:_QUOTED_CHARACTERS]!r} is not a set of ranks such as 0-3,8")


def _check_rank(rank: int) -> None:
    if rank >= MAX_RANK:
        raise ValueError(f"rank {rank} is not between 0 and {MAX_RANK - 1:,}")


def parse_ranks(text: str) -> list[int]:
    ranks: list[int] = []
    for first, last in rank_spans(text):
        ranks += range(max(first, ranks[-1] + 1) if ranks else first, last + 1)
    return ranks


def name_ranks(ranks: Iterable[int]) -> str:
    """Returns 'rank 1' or 'ranks 0-3,8', cut short when the set is scattered."""
    unique = set(ranks)
    spans = _ranges(unique)
    if len(spans) > 8:
        return f"{len(unique)} ranks ({_text(spans[:6])},...)"
    return f"rank{'' if len(unique) == 1 else 's'} {_text(spans)}"

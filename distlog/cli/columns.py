"""Lays out a table in lines of text. No word is broken, so that any name or path can be copied."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len

_GAP = "  "
_NARROWEST = 12  # characters; rather than squeeze a column further, a table runs past the edge
_LONGEST_NUMBER = 26  # characters, as 2**64 has; a longer one is a list of ranks
_NUMERIC = re.compile(r"-|[-+]?[\d,.]+(e[-+]\d+)?( ?([KMGT]?i?B|%|x|ms|s|min|h))?|nan|-?inf")
# A long list of ranks has no spaces, and may break after any comma.
_PIECE = re.compile(r"[\d-]+,(?=[\d,-]{20})|\S+\s*|\s+")


class _Column(NamedTuple):
    widest: int
    longest_word: int
    narrowest: int
    is_numeric: bool


def lay_out(
    headers: Sequence[str], rows: Sequence[Sequence[str]], room: int
) -> tuple[list[str], list[str]]:
    """Returns the lines of the header, and those of the rows.

    Wide columns wrap between words. A cell with a word that is too long for its column gets a line
    of its own: above its row if it is the first, and else below.
    """
    columns = [_measure(header, [row[i] for row in rows]) for i, header in enumerate(headers)]
    widths = _widths(columns, room - len(_GAP) * (len(columns) - 1))
    body = []
    for row in rows:
        apart = [i for i, cell in enumerate(row) if _longest_word(cell) > widths[i]]
        inside = ["" if i in apart else cell for i, cell in enumerate(row)]
        body += [row[0]] if 0 in apart else []
        body += _lines(inside, columns, widths) if any(inside) or not apart else []
        body += [f"{_GAP}{headers[i]}: {row[i]}" for i in apart if i]
    return list(_lines(headers, columns, widths)), body


def _longest_word(text: str) -> int:
    return max((cell_len(piece.rstrip()) for piece in _PIECE.findall(text)), default=0)


def _measure(header: str, cells: list[str]) -> _Column:
    widest = max(map(cell_len, cells), default=0)
    is_numeric = widest <= _LONGEST_NUMBER and all(_NUMERIC.fullmatch(c or "-") for c in cells)
    narrowest = max(_longest_word(header), widest if is_numeric else 0)
    longest_word = max([narrowest, *map(_longest_word, cells)])
    return _Column(max(widest, cell_len(header)), longest_word, narrowest, is_numeric)


def _widths(columns: list[_Column], room: int) -> list[int]:
    """Narrows the widest columns first, and below their longest words only if it must."""
    caps = range(max(room, _NARROWEST), 0, -1)
    wrapped = ([max(min(c.widest, cap), c.longest_word) for c in columns] for cap in caps)
    squeezed = (
        [max(min(c.longest_word, max(cap, _NARROWEST)), c.narrowest) for c in columns]
        for cap in caps
    )
    for widths in itertools.chain(wrapped, squeezed):
        if sum(widths) <= room:
            break
    return widths


def _wrapped(text: str, width: int) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    lines = [""]
    for piece in _PIECE.findall(text):
        if lines[-1] and cell_len(lines[-1] + piece.rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def _lines(cells: Sequence[str], columns: list[_Column], widths: list[int]) -> Iterator[str]:
    for parts in itertools.zip_longest(*map(_wrapped, cells, widths), fillvalue=""):
        padded = []
        for part, column, width in zip(parts, columns, widths, strict=True):
            padding = " " * (width - cell_len(part))
            padded.append(padding + part if column.is_numeric else part + padding)
        yield _GAP.join(padded).rstrip()

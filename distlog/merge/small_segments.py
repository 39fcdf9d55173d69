"""Packs small segments into one file for the merge.

DuckDB takes about a millisecond for each file that it opens, and every DataLoader worker that
prints a line leaves two.
"""

from pathlib import Path

from distlog.store.layout import Segment, Writer
from distlog.store.reader import parse_line, read_lines

_SMALL_BYTES = 8 << 10


def is_small(segment: Segment) -> bool:
    return segment.size < _SMALL_BYTES


def pack(segments: list[Segment], writers: dict[Writer, str], target: Path) -> None:
    """Each line gets the fields that `writers` has for it. A damaged line keeps only those."""
    with open(target, "wb") as packed:
        for segment in segments:
            start = b"{" + writers[segment.writer].encode()
            for text in read_lines(segment.path):
                rest = b"," + text.strip()[1:] if parse_line(text) else b"}"
                packed.write(start + rest + b"\n")

"""Checks the lines of many segments, and packs them into few files for the merge.

DuckDB takes about a millisecond for each file that it opens. It would also make a guess at some
damage: it takes "us":1.7 for 2.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from distlog.store.layout import Segment, Writer
from distlog.store.reader import DAMAGE, StoredLine, parse_line, read_blocks

_FILE_BYTES = 64 << 20  # all the room on disk that packing takes, however long the run is


class _Skipped(msgspec.Struct, gc=False):
    """Any object fits this. Skipping its values takes a quarter of the time of building them."""


class _Envelope(StoredLine):
    data: _Skipped  # type: ignore[assignment]


_skim = msgspec.json.Decoder(_Envelope).decode
# These find three digits or more after "e" or "e+". One pattern for both letters would search
# several times slower, and so would an optional sign.
_HUGE_EXPONENTS = [re.compile(e + rb"[+\d]\d\d+(?<!\+\d\d)[,\]}\s]") for e in (b"e", b"E")]


Block = tuple[float, Writer, bytes]  # the share of all lines that came before, and some whole lines


class Lines(NamedTuple):
    """What a merge takes in. It may have to read the blocks twice."""

    writers: list[Writer]
    size: int
    blocks: Callable[[], Iterator[Block]]

    @classmethod
    def of(cls, segments: list[Segment]) -> "Lines":
        def blocks() -> Iterator[Block]:
            for place, segment in enumerate(segments):
                for block in read_blocks(segment.path):
                    yield place / len(segments), segment.writer, block

        size = sum(segment.size for segment in segments)
        return cls([segment.writer for segment in segments], size, blocks)


def pack(lines: Lines, fields: dict[Writer, str], scratch: Path) -> Iterator[tuple[Path, float]]:
    """Yields at least one file, with the share of the lines that is done, and then removes it.

    A packed line has the `fields` of its writer, and the `line`, which is null if it is damaged.
    """
    blocks = (
        (share, f'{{{fields[writer]},"line":'.encode(), block)
        for share, writer, block in lines.blocks()
    )
    for number in itertools.count():
        path, done = scratch / f"packed-{number}.jsonl", 1.0
        with open(path, "wb") as packed:
            for share, start, block in blocks:
                packed.writelines((start, (b"}\n" + start).join(_checked_lines(block)), b"}\n"))
                if packed.tell() >= _FILE_BYTES:
                    done = share
                    break
        yield path, done
        path.unlink()
        if done == 1:
            return


def _checked_lines(block: bytes) -> list[bytes]:
    lines = block.removesuffix(b"\n").split(b"\n")
    if _are_surely_intact(block, lines):
        return lines
    return [line if parse_line(line) else b"null" for line in lines]


def _are_surely_intact(block: bytes, lines: list[bytes]) -> bool:
    """Skipping a value checks neither its UTF-8 nor a number's range, so those are checked here."""
    try:
        block.decode()
        list(map(_skim, lines))
    except DAMAGE:
        return False
    return not any(pattern.search(block) for pattern in _HUGE_EXPONENTS)

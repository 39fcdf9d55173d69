"""Holds an excerpt of a run in memory, with the equal events of its ranks once.

A verdict needs little but rare events, and reads them from here. Only the kinds that a query asks
for go through DuckDB's fold.
"""

import collections
import fnmatch
import operator
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from distlog.events.outlines import Outline
from distlog.merge import excerpt, large_events
from distlog.merge.database import Connection
from distlog.merge.excerpt import KIND, Extent
from distlog.merge.fold import fold, in_order
from distlog.merge.packing import Block, Lines
from distlog.merge.rows import P, Rows, Typed, decoder
from distlog.merge.spools import Spools
from distlog.store.reader import DAMAGE, Count, Step

_FEW_LINES = 20_000  # it is quicker to fold so many at once than kind by kind


class _Copy(msgspec.Struct, gc=False, order=True, forbid_unknown_fields=True):
    """The part of a line before its kind, and the number of its writer."""

    writer: int
    seq: Count
    us: Count


class _Content(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """The rest of a line."""

    kind: str
    data: msgspec.Raw
    step: Step | None = None


# The copies of each text, by attempt and by whether launchers wrote them. A text is the rest of a
# line, and its copies are lines of JSON. Both stay so, since most kinds are never asked for.
_ByText = dict[tuple[int, bool], dict[bytes, bytearray]]
_KIND_NAME = re.compile(rb'\s*:\s*"([^"]*)"')
_decode_copies = msgspec.json.Decoder(_Copy).decode_lines
_decode_content = msgspec.json.Decoder(_Content).decode
_time_of = operator.attrgetter("us")


def _intact(copies: bytes | bytearray) -> list[_Copy]:
    try:
        return _decode_copies(copies)
    except DAMAGE:
        lines = copies.split(b"\n")
        return [copy for line in lines for copy in _intact(line)] if len(lines) > 1 else []


def _by_kind(found: _ByText) -> dict[str, list[tuple[int, bytes, bytearray]]]:
    """Returns each text with its attempt and its copies."""
    by_name = collections.defaultdict(list)
    for (attempt, _), by_text in found.items():
        for text, copies in by_text.items():
            if match := _KIND_NAME.match(text):
                by_name[match[1]].append((attempt, text, copies))
    return {name.decode(errors="replace"): texts for name, texts in by_name.items()}


class Unmerged:
    def __init__(self, spools: Spools, extent: Extent, db: Callable[[], Connection]) -> None:
        self._db, self._lines = db, 0
        self._last_copies = bytearray()  # of each segment
        self._rows: dict[frozenset[str], Rows] = {}
        self._large = dict(large_events.read(spools.shared))
        self.writers = in_order(spools.writers)
        self._ranks = [writer.rank for writer in self.writers]
        self._by_kind = _by_kind(self._read(spools, extent))
        self._outlined = {event.data.of_kind for event in self._decoded([Outline])}
        self.kinds = (self._by_kind.keys() - {Outline.kind}) | self._outlined

    def _read(self, spools: Spools, extent: Extent) -> _ByText:
        numbers = {writer: number for number, writer in enumerate(self.writers)}
        found: _ByText = collections.defaultdict(lambda: collections.defaultdict(bytearray))
        for writer, lines in excerpt.read(spools, extent):
            by_text = found[writer.attempt, writer.rank is None]
            end = b'"writer":%d}\n' % numbers[writer]
            for start, _, text in lines:
                by_text[text] += start + end
            self._lines += len(lines)
            self._last_copies += lines[-1][0] + end if lines else b""
        return found

    @property
    def last_time(self) -> float | None:
        return max((copy.us / 1e6 for copy in _intact(self._last_copies)), default=None)

    def typed(self, *kinds: type[P]) -> Iterator[Typed[P]]:
        """Yields what `Rows.typed` would."""
        names = [kind.kind for kind in kinds]
        if self._outlined.intersection(names):
            return self.rows(names).typed(*kinds)
        return self._decoded(kinds)

    def _events(self, kind: str) -> Iterator[tuple[int, _Content, list[_Copy]]]:
        for attempt, text, copies in self._by_kind.get(kind, ()):
            try:
                content = _decode_content(b"{" + KIND + text)
            except DAMAGE:
                continue
            yield attempt, content, _intact(copies)

    def _decoded(self, kinds: Sequence[type[P]]) -> Iterator[Typed[P]]:
        decode = decoder(kinds)
        found: list[tuple[int, int, int, int, Typed[P]]] = []
        for kind in kinds:
            for attempt, content, copies in self._events(kind.kind):
                data = bytes(content.data)
                if isinstance(payload := decode(kind.kind, self._large.get(data, data)), str):
                    continue
                for row, ranks in self._folded(copies):
                    us = min(map(_time_of, row))
                    event = Typed(us / 1e6, attempt, ranks, content.step, payload)
                    found.append((us, row[0].writer, row[0].seq, len(found), event))
        return (event for *_, event in sorted(found))

    def _folded(self, copies: list[_Copy]) -> list[tuple[list[_Copy], list[int]]]:
        """The n-th time that a rank records something goes with the other ranks' n-th time."""
        copies.sort()
        ranks: list[Any] = [self._ranks[copy.writer] for copy in copies]
        if not ranks or ranks[0] is None:
            return [([copy], []) for copy in copies]
        if len(set(ranks)) == len(ranks):
            return [(copies, ranks)]
        rows: list[tuple[list[_Copy], list[int]]] = []
        turns = collections.Counter[int]()
        for copy, rank in zip(copies, ranks, strict=True):
            if turns[rank] == len(rows):
                rows.append(([], []))
            rows[turns[rank]][0].append(copy)
            rows[turns[rank]][1].append(rank)
            turns[rank] += 1
        return rows

    def rows(self, kinds: Collection[str]) -> Rows:
        """Returns merged rows that have at least all events of these kinds, or patterns."""
        patterns = ["*"] if self._lines < _FEW_LINES else kinds
        wanted = frozenset(kind for one in patterns for kind in fnmatch.filter(self.kinds, one))
        if wanted not in self._rows:
            with tempfile.TemporaryDirectory(prefix="distlog-") as name:
                self._rows[wanted] = Rows(self._db(), self._merge(wanted, Path(name)))
        return self._rows[wanted]

    def _merge(self, kinds: frozenset[str], scratch: Path) -> Path:
        names = kinds | {Outline.kind} if kinds & self._outlined else kinds
        by_writer: dict[int, bytearray] = collections.defaultdict(bytearray)
        stubs = {}
        for _, content, copies in (one for kind in names for one in self._events(kind)):
            text = msgspec.json.encode(content)[1:]
            for copy in copies:
                by_writer[copy.writer] += b'{"seq":%d,"us":%d,%b\n' % (copy.seq, copy.us, text)
            if (data := bytes(content.data)) in self._large:
                stubs[data] = self._large[data]

        def blocks() -> Iterator[Block]:
            return ((0, self.writers[number], bytes(text)) for number, text in by_writer.items())

        size = sum(map(len, by_writer.values()))
        lines = Lines([self.writers[number] for number in by_writer], size, blocks)
        large = large_events.write_stubs(stubs.items(), scratch / "large.jsonl")
        fold(lines, large, target := scratch / "rows.parquet", scratch, lambda done: None)
        return target

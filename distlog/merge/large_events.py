"""Keeps one copy of each large event apart for the merge, which folds stubs in its place.

DuckDB works on thousands of rows at once, and cannot hold that many plans.
"""

import collections
from pathlib import Path

import msgspec

from distlog.store import shared
from distlog.store.layout import ESSENTIAL, Segment
from distlog.store.reader import DAMAGE, parse_line, read_lines

_LARGE_BYTES = 32 << 10
_MOST_BYTES = 100 << 20  # any further ones stay in their lines


class LargeEvents:
    def __init__(self, scratch: Path, files: list[shared.File]) -> None:
        self.file = scratch / "large.jsonl"  # of {"stub": text, "data": what it stands for}
        self._folder = scratch / "stubbed"
        self._digests: set[str] = set()
        self._room = _MOST_BYTES
        holders = collections.defaultdict(list)
        for file in files:
            holders[file.digest].append(file.path.parent)
        for digest, folders in holders.items():
            if data := shared.read(digest, folders):
                self._add(digest, data)

    def __bool__(self) -> bool:
        return bool(self._digests)

    def _add(self, digest: str, data: bytes) -> None:
        self._digests.add(digest)
        entry = {"stub": shared.stub(digest).decode(), "data": msgspec.Raw(data)}
        with open(self.file, "ab") as file:
            file.write(msgspec.json.encode(entry) + b"\n")

    def take_from(self, segment: Segment) -> Segment:
        """For format 1, in which each rank's spool has the whole plan: a copy with stubs."""
        if segment.lane != ESSENTIAL or segment.size < _LARGE_BYTES:
            return segment
        self._folder.mkdir(exist_ok=True)
        with open(self._folder / segment.name, "wb") as copy:
            for text in read_lines(segment.path):
                copy.write(self._stubbed(text) if len(text) >= _LARGE_BYTES else text)
            return segment._replace(path=copy.name, size=copy.tell())

    def _stubbed(self, text: bytes) -> bytes:
        try:
            stubbed, digest, data = shared.split(text)
        except (*DAMAGE, KeyError):
            return text
        if digest not in self._digests:
            if len(data) > self._room or not parse_line(text):
                return text
            self._room -= len(data)
            self._add(digest, data)
        return stubbed

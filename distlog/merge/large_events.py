"""Takes large events out of the spools for the merge, and keeps one copy of each.

Every rank records the whole plan. DuckDB works on thousands of rows at once, and cannot hold that
many plans.
"""

import hashlib
from pathlib import Path

import msgspec

from distlog.store.layout import ESSENTIAL, Segment
from distlog.store.reader import parse_line, read_lines

_LARGE_BYTES = 32 << 10
_MOST_BYTES = 100 << 20  # any further ones stay in their lines


class LargeEvents:
    def __init__(self, scratch: Path) -> None:
        self.file = scratch / "large.jsonl"  # of {"stub": text, "data": what it stands for}
        self._folder = scratch / "stubbed"
        self._stubs: dict[bytes, bytes] = {}
        self._room = _MOST_BYTES

    def __bool__(self) -> bool:
        return bool(self._stubs)

    def take_from(self, segment: Segment) -> Segment:
        """The segment, with a stub in place of each large event's data."""
        if segment.lane != ESSENTIAL or segment.size < _LARGE_BYTES:
            return segment
        self._folder.mkdir(exist_ok=True)
        with open(self._folder / segment.name, "wb") as copy:
            for text in read_lines(segment.path):
                copy.write(self._stubbed(text) if len(text) >= _LARGE_BYTES else text)
            return segment._replace(path=copy.name, size=copy.tell())

    def _stubbed(self, text: bytes) -> bytes:
        try:
            fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return text
        data = fields.get("data", msgspec.Raw())
        digest = hashlib.sha256(memoryview(data)).digest()
        if digest not in self._stubs:
            if len(data) > self._room or not parse_line(text):
                return text
            self._room -= len(data)
            self._stubs[digest] = msgspec.json.encode({"sha256": digest.hex()})
            with open(self.file, "ab") as file:
                entry = {"stub": self._stubs[digest].decode(), "data": data}
                file.write(msgspec.json.encode(entry) + b"\n")
        return msgspec.json.encode(fields | {"data": msgspec.Raw(self._stubs[digest])}) + b"\n"

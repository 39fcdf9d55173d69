"""Reads spools line by line. A damaged line costs only itself."""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

from distlog.events.codec import MAX_LINE_BYTES, MAX_NUMBER
from distlog.interruptions import pass_on
from distlog.store import layout
from distlog.store.files import open_regular
from distlog.store.layout import Writer

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_NUMBER)]
Step = Annotated[int, msgspec.Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]


class StoredLine(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    seq: Count
    us: Count
    kind: str
    data: dict[str, Any]
    step: Step | None = None


_decoder = msgspec.json.Decoder(StoredLine)
DAMAGE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_BLOCK_BYTES = 1 << 16


def parse_line(text: bytes) -> StoredLine | None:
    try:
        return _decoder.decode(text)
    except DAMAGE:
        return None


def read_blocks(path: str | Path, offset: int = 0) -> Iterator[bytes]:
    """Yields many whole lines at a time. One over the limit comes in pieces that do not parse."""
    try:
        with open_regular(path) as file:
            file.seek(offset)
            while block := file.read(_BLOCK_BYTES):
                if len(block) < _BLOCK_BYTES and block.endswith(b"\n"):  # as most segments are
                    yield block
                    return
                begun = len(block) - block.rfind(b"\n") - 1
                yield block + file.readline(MAX_LINE_BYTES + 1 - begun)
    except FileNotFoundError as error:  # trimmed meanwhile, or no regular file
        pass_on(error)


def read_lines(path: str | Path, offset: int = 0) -> Iterator[bytes]:
    """Yields each line with its newline. One over the limit comes in pieces that do not parse."""
    try:
        with open_regular(path) as file:
            file.seek(offset)
            yield from iter(lambda: file.readline(MAX_LINE_BYTES + 1), b"")
    except FileNotFoundError as error:  # trimmed meanwhile, or no regular file
        pass_on(error)


class Follower:
    """Yields each event of a growing run once."""

    def __init__(self, run: Path, lane: str = "") -> None:
        self._run, self._lane = run, lane
        self._offsets: dict[str, int] = {}

    def poll(self) -> Iterator[tuple[Writer, StoredLine]]:
        return ((writer, line) for writer, text in self.new_lines() if (line := parse_line(text)))

    def new_lines(self, skipping: Container[str] = ()) -> Iterator[tuple[Writer, bytes]]:
        """Yields the unread lines. `skipping` names folders that are known to have none."""
        folders = (folder for folder in layout.folders(self._run) if folder.name not in skipping)
        for segment in (one for folder in folders for one in layout.segments(folder, self._lane)):
            offset = self._offsets.get(name := segment.name, 0)
            if offset >= segment.size:
                continue
            for text in read_lines(segment.path, offset):
                unfinished = not text.endswith(b"\n") and len(text) <= MAX_LINE_BYTES
                if unfinished or offset >= segment.size:
                    break
                offset = self._offsets[name] = offset + len(text)
                yield segment.writer, text

"""Keeps track of which spool bytes the collector has."""

from pathlib import Path

from distlog.interruptions import pass_on
from distlog.store import layout, shared
from distlog.transport.wire import MAX_BATCH_BYTES, MAX_CHUNKS, Chunk

File = layout.Segment | shared.File


class Outbox:
    def __init__(self, folder: Path, containing: str = "") -> None:
        self._folder, self._containing = folder, containing
        self._delivered: dict[str, int] = {}

    def waiting(self) -> list[File]:
        """Returns the files with new bytes. Shared files come before the lines that name them."""
        segments = layout.essential_first(layout.segments(self._folder, self._containing))
        found: list[File] = [*shared.files(self._folder), *segments]
        return [file for file in found if file.size > self._delivered.get(file.name, 0)]

    def take(self, waiting: list[File], room: int = MAX_BATCH_BYTES) -> list[Chunk]:
        chunks: list[Chunk] = []
        for segment in waiting:
            offset = self._delivered.get(segment.name, 0)
            wanted = segment.size - offset
            if room <= 0 or len(chunks) == MAX_CHUNKS:
                break
            if wanted <= 0:
                continue
            try:
                with open(segment.path, "rb") as file:
                    file.seek(offset)
                    data = file.read(min(wanted, room))
            except FileNotFoundError as error:  # trimmed meanwhile
                pass_on(error)
                continue
            room -= len(data)
            if len(data) < wanted:  # whole lines where possible: the rest may never follow
                data = data[: data.rfind(b"\n") + 1 or None]
            if data:
                chunks.append(Chunk(segment.name, offset, data))
        return chunks

    def confirm(self, sizes: dict[str, int]) -> None:
        """A size may be ahead (a shared directory) or behind (a new collector)."""
        self._delivered.update(sizes)

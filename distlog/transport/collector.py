"""Writes batches into the run. Offsets make a repeated batch harmless."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from distlog.interruptions import pass_on
from distlog.store import budget, layout, shared
from distlog.store.layout import Writer
from distlog.transport import wire


class Collector:
    def __init__(self, run: Path, max_bytes: int, world_size: int) -> None:
        self.finished: set[str] = set()
        self.world_size = world_size
        self.on_error: Callable[[OSError], None] = lambda error: None
        self._run, self._max_bytes = run, max_bytes
        self._used_bytes: int | None = None  # at most, since trimming is not counted
        self._working = threading.Lock()
        self._senders: set[str] = set()
        self._with_news: set[str] = set()

    @contextlib.contextmanager
    def paused(self) -> Iterator[set[str]]:
        """Holds batches back while this process reads, as each write would wait for the GIL.

        It yields the folders that have sent nothing essential since the last pause.
        """
        with self._working:
            quiet, self._with_news = self._senders - self._with_news, set()
            yield quiet

    def receive(self, batch: wire.ChunkBatch) -> dict[str, int] | None:
        """Accepts a batch from the network, once no reader has paused the collector."""
        with self._working:
            return self.accept(batch) if batch.run == self._run.name else None

    def accept(self, batch: wire.ChunkBatch) -> dict[str, int] | None:
        """Writes the batch and returns each segment's size, or None if it refuses the batch."""
        names_are_ours = all(layout.holds_events(chunk.name) for chunk in batch.chunks)
        if not (names_are_ours and layout.FOLDER.fullmatch(batch.folder)):
            return None
        folder, sizes = self._run / layout.SPOOLS / batch.folder, {}
        for chunk in batch.chunks:
            try:
                sizes[chunk.name] = self._write(folder, chunk)
            except OSError as error:
                pass_on(error)
                self.on_error(error)
        self._senders.add(batch.folder)
        if any(layout.ESSENTIAL in name for name in sizes):
            self._with_news.add(batch.folder)
        if batch.final:
            self.finished.add(batch.folder)
        return sizes

    def _write(self, folder: Path, chunk: wire.Chunk) -> int:
        path = os.path.join(folder, chunk.name)
        try:
            size = os.stat(path).st_size
        except FileNotFoundError as error:
            pass_on(error)
            size = 0
        # In a shared directory the bytes are there already.
        new = chunk.data[size - chunk.offset :] if chunk.offset <= size else b""
        if not new:
            return size
        if not size:
            layout.make_folder(folder)
        disk_bytes = budget.room_bytes(self._run)
        # Senders trim by their own disks, which may be larger. What no verdict needs waits there.
        can_wait = any(f".{lane}-" in chunk.name for lane in layout.TRIMMED_LANES)
        limit_bytes = max(2 * self._max_bytes, 64 << 20)
        if not self._has_room(
            len(new), min(limit_bytes, 2 * disk_bytes) if can_wait else limit_bytes
        ):
            return size
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            written = os.pwrite(fd, new, size)
        finally:
            os.close(fd)
        is_first = chunk.name.endswith(layout.FIRST_SEGMENT)
        if not size and not is_first and (writer := Writer.of(chunk.name)):
            allowed_bytes = min(self._max_bytes, disk_bytes)
            budget.trim(folder, writer.rank, allowed_bytes // self.world_size)
        return size + written

    def _has_room(self, size: int, limit_bytes: int) -> bool:
        """Trimming keeps honest senders within the budget, and this limit stops any other."""
        if self._used_bytes is None or self._used_bytes + size > limit_bytes:
            self._used_bytes = sum(segment.size for segment in layout.run_segments(self._run))
            self._used_bytes += sum(file.size for file in shared.of_run(self._run))
        self._used_bytes += size
        return self._used_bytes <= limit_bytes

"""Keeps the last memory samples of a node's living ranks in a file, replaced at each sample.

Kubernetes kills a whole container at its limit, so the node process may get no chance to record
them.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from distlog.events.job import Memory
from distlog.interruptions import ignoring
from distlog.store.files import MAX_STATE_BYTES, read_bounded, replace_file
from distlog.store.layout import Writer
from distlog.store.reader import DAMAGE

SUFFIX = ".memory"


def write(folder: Path, writer: Writer, latest: list[Memory]) -> None:
    replace_file(folder / (writer.name + SUFFIX), msgspec.json.encode(latest))


def in_folders(folders: list[Path]) -> dict[tuple[int, int], Memory]:
    """Returns the latest samples by attempt and rank, even if a node process was replaced."""
    ordered = sorted(_all(folders), key=lambda item: item[1].samples[-1].us)
    return {(attempt, memory.rank): memory for attempt, memory in ordered}


def _all(folders: list[Path]) -> Iterator[tuple[int, Memory]]:
    for path in (path for folder in folders for path in folder.glob(f"*{SUFFIX}")):
        latest = []
        with ignoring(OSError, *DAMAGE):
            latest = msgspec.json.decode(read_bounded(path, MAX_STATE_BYTES), type=list[Memory])
        if writer := Writer.of(path.name):
            yield from ((writer.attempt, memory) for memory in latest if memory.samples)

"""Keeps one copy of each large event apart for the merge, which folds stubs in its place.

DuckDB works on thousands of rows at once, and cannot hold that many plans.
"""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from distlog.store import shared


def read(files: list[shared.File]) -> Iterator[tuple[bytes, bytes]]:
    """Yields each stub, and the data that it stands for."""
    holders = collections.defaultdict(list)
    for file in files:
        holders[file.digest].append(file.path.parent)
    for digest, folders in holders.items():
        if data := shared.read(digest, folders):
            yield shared.stub(digest), data


def write_stubs(events: Iterable[tuple[bytes, bytes]], target: Path) -> Path | None:
    """Writes a line of {"stub": text, "data": what it stands for} for each, if there are any."""
    with open(target, "wb") as lines:
        for stub, data in events:
            entry = {"stub": stub.decode(), "data": msgspec.Raw(data)}
            lines.write(msgspec.json.encode(entry) + b"\n")
        return target if lines.tell() else None

"""Keeps one copy of each large event apart for the merge, which folds stubs in its place.

DuckDB works on thousands of rows at once, and cannot hold that many plans.
"""

import collections
from pathlib import Path

import msgspec

from distlog.store import shared


def write_stubs(files: list[shared.File], target: Path) -> Path | None:
    """Writes a line of {"stub": text, "data": what it stands for} for each, if there are any."""
    holders = collections.defaultdict(list)
    for file in files:
        holders[file.digest].append(file.path.parent)
    with open(target, "wb") as lines:
        for digest, folders in holders.items():
            if data := shared.read(digest, folders):
                entry = {"stub": shared.stub(digest).decode(), "data": msgspec.Raw(data)}
                lines.write(msgspec.json.encode(entry) + b"\n")
        return target if lines.tell() else None

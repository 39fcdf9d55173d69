"""A run's spools as they stand. Each folder is listed once, since there may be thousands."""

import contextlib
import hashlib
import os
from functools import cached_property
from pathlib import Path

from distlog.store import layout, shared, unfinished
from distlog.store.layout import Segment, Writer


class Spools:
    def __init__(self, run: Path) -> None:
        self.run = run
        self.segments: list[Segment] = []
        self.shared: list[shared.File] = []
        self.names: dict[Path, list[str]] = {}  # by folder
        # These hold more than events, such as progress records. A folder that was shipped does not.
        self.own_folders: list[Path] = []
        for folder in layout.folders(run):
            self._add(folder)
        # By the name of a segment: the lines that dead ranks left unfinished.
        self.unfinished = {
            name: content
            for folder in self.own_folders
            for name, content in unfinished.segments_for(folder).items()
        }

    def _add(self, folder: Path) -> None:
        names = self.names[folder] = layout.names_in(folder)
        segments = layout.segments_among(folder, names)
        self.segments += [one for one in segments if one.size and one.writer.is_possible]
        shared_names = [name for name in names if name.endswith(layout.SHARED_SUFFIX)]
        for name in filter(layout.is_shared_name, shared_names):
            with contextlib.suppress(OSError):
                self.shared.append(shared.File(path := folder / name, os.stat(path).st_size))
        if len(names) > len(segments) + len(shared_names):
            self.own_folders.append(folder)

    @property
    def writers(self) -> set[Writer]:
        found = {segment.writer for segment in self.segments}
        return found | {one for one in map(Writer.of, self.unfinished) if one and one.is_possible}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Returns each segment's size, by its name."""
        return {segment.name: segment.size for segment in self.segments}

    @cached_property
    def fingerprint(self) -> str:
        listing = "".join(f"{segment.name} {segment.size}\n" for segment in self.segments)
        listing += "".join(f"{file.name} {file.size}\n" for file in self.shared)
        listing += "".join(f"{name} {len(content)}\n" for name, content in self.unfinished.items())
        return hashlib.sha256(listing.encode()).hexdigest()[:16]

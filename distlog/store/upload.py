"""Keeps a remote copy of a growing run up to date."""

import contextlib
import os
from pathlib import Path

from distlog.store import layout, progress, shared
from distlog.store.layout import Segment
from distlog.store.remote import Remote, split_tail, tail_name

_SMALL_BYTES = 256 << 10  # cheaper to send again than to keep a tail of
_TAIL_SHARE = 0.25
_SENT_FIRST = (".jsonl", progress.SUFFIX)


class Upload:
    """Each launcher sends its own folder of spools, so no node's record depends on another node."""

    def __init__(self, remote: Remote, run: Path, folder: str) -> None:
        self._remote, self._run = remote, run
        self._folder = run / layout.SPOOLS / folder
        self._sent = self._listed()  # sizes by path within the run, tails included
        self._stamps: dict[str, tuple[int, int]] = {}

    def _listed(self, folder: str = "") -> dict[str, int]:
        folder = folder or self._name(self._folder)
        with contextlib.suppress(Exception):  # a job may be allowed to write but not to list
            found = self._remote.sizes(f"{self._run.name}/{folder}")
            return {f"{folder}/{name}": size for name, size in found.items()}
        return {}

    def _name(self, path: str | Path) -> str:
        return Path(path).relative_to(self._run).as_posix()

    def send_own(self) -> None:
        """Sends what is new in this launcher's folder, in as few bytes as it takes."""
        if layout.MANIFEST not in self._stamps:
            self._send_first_manifest()
        segments = layout.segments(self._folder)
        self._remote.each(self._send_changed, (file.path for file in shared.files(self._folder)))
        self._remote.each(self._send_new_bytes, layout.essential_first(segments))
        self._remote.each(self._send_changed, self._folder.glob(f"*{progress.SUFFIX}"))
        self._remove_trimmed()

    def complete_own(self) -> None:
        """Sends each segment whole and leaves no tail, so that any tool can copy the run."""
        self._remote.each(self._send_whole, layout.segments(self._folder))

    def send_attachments(self) -> None:
        """Sends the other files that ranks keep beside their spools, such as saved tensors."""
        of_ranks = (path for path in self._folder.glob("*") if layout.Writer.of(path.name))
        self._remote.each(self._send_changed, (p for p in of_ranks if p.suffix not in _SENT_FIRST))

    def send_merged(self) -> None:
        for path in layout.merged_files(self._run):
            self._send_changed(path)

    def send_collected(self) -> None:
        """Sends what other nodes shipped here but did not upload themselves."""
        theirs = [s for s in layout.run_segments(self._run) if Path(s.path).parent != self._folder]
        if theirs:
            already_sent = {file.name for file in shared.files(self._folder)}
            by_size = sorted(shared.of_run(self._run), key=lambda file: file.size)
            longest = {file.name: file for file in by_size if file.name not in already_sent}
            self._sent |= self._listed(layout.SPOOLS)
            self._remote.each(self._send_whole, longest.values())
            self._remote.each(self._send_whole, layout.essential_first(theirs))

    def withdraw(self) -> None:
        """Removes the upload, since the rank has moved its spools to the run its job agreed on."""
        for name in [*self._sent, *self._stamps]:
            self._remove(name)

    def _send_first_manifest(self) -> None:
        """Sends the manifest unless one is there already, since that may be the merged one."""
        with contextlib.suppress(Exception):
            if layout.MANIFEST in self._remote.names(self._run.name):
                self._stamps[layout.MANIFEST] = (0, 0)
                return
        self._send_changed(self._run / layout.MANIFEST)

    def _send_new_bytes(self, segment: Segment) -> None:
        name = self._name(segment.path)
        whole = self._sent.get(name, 0)
        tail = tail_name(name, whole)
        if whole < _SMALL_BYTES or segment.size - whole > whole * _TAIL_SHARE:
            self._send_whole(segment)
        elif segment.size > whole + self._sent.get(tail, 0):
            self._send(tail, segment, whole)

    def _send_whole(self, segment: Segment | shared.File) -> None:
        name = self._name(segment.path)
        before = self._sent.get(name, 0)
        if segment.size > before:
            self._send(name, segment, 0)
            if self._sent.get(name, 0) > before and tail_name(name, before) in self._sent:
                self._remove(tail_name(name, before))

    def _send(self, name: str, segment: Segment | shared.File, offset: int) -> None:
        try:
            content = Path(segment.path).read_bytes()[offset:]
        except FileNotFoundError:  # trimmed meanwhile
            return
        self._remote.write(f"{self._run.name}/{name}", content)
        self._sent[name] = len(content)

    def _send_changed(self, path: Path) -> None:
        try:
            stat, name = os.stat(path), self._name(path)
        except FileNotFoundError:
            return
        if stat.st_size and self._stamps.get(name) != (stamp := (stat.st_size, stat.st_mtime_ns)):
            self._remote.write(f"{self._run.name}/{name}", path)
            self._stamps[name] = stamp

    def _remove_trimmed(self) -> None:
        """The byte budget holds for the copy too. A deleted run, though, keeps its copy."""
        for name in list(self._sent):
            if layout.is_trimmed(self._run / split_tail(name)[0]):
                self._remove(name)

    def _remove(self, name: str) -> None:
        self._remote.remove(f"{self._run.name}/{name}")
        self._sent.pop(name, None)

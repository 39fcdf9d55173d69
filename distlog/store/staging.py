"""Where DISTLOG_DIR is not on a local disk, a launcher's processes write to a local staging
directory, and a process of its own copies from there.

A staging directory holds runs as DISTLOG_DIR does, and a note that says where they belong. Until
all is copied, the folder of spools in DISTLOG_DIR has a note that says where the rest is.
"""

import fcntl
import glob
import os
import shutil
import socket
from pathlib import Path

import msgspec

from distlog.interruptions import ignoring, pass_on
from distlog.store import budget, disks, layout, progress
from distlog.store.descriptors import Descriptor
from distlog.store.files import MAX_STATE_BYTES, read_bounded, replace_file
from distlog.store.mirror import Mirror
from distlog.store.reader import DAMAGE

_PREFIX, _NOTE = "distlog-staging-", "staging.json"
_LEAST_FREE_BYTES = 200 << 20


class StagingNote(msgspec.Struct):
    host: str
    staging: str
    home: str  # DISTLOG_DIR
    folder: str


def choose(home: str, folder: str) -> str | None:
    """Returns a staging directory, or None if `home` is local or no local disk has room."""
    if disks.is_local(home):
        return None
    for directory in disks.local_temporary_directories():
        if shutil.disk_usage(directory).free >= _LEAST_FREE_BYTES:
            return os.path.join(directory, _PREFIX + folder)
    return None


def claim(staging: str, home: str, folder: str) -> Descriptor:
    """Makes the directory. No reader removes it for as long as the descriptor is open."""
    os.makedirs(staging, 0o700, exist_ok=True)
    note = Path(staging, _NOTE)
    if not note.exists():
        replace_file(
            note, msgspec.json.encode(StagingNote(socket.gethostname(), staging, home, folder))
        )
    lock = Descriptor.open(note, os.O_RDONLY)
    fcntl.flock(lock.fd, fcntl.LOCK_SH)
    return lock


def _read_note(folder: Path) -> StagingNote | None:
    with ignoring(OSError, *DAMAGE):
        return msgspec.json.decode(read_bounded(folder / _NOTE, MAX_STATE_BYTES), type=StagingNote)
    return None


def unfinished_copies(run: Path) -> list[StagingNote]:
    return notes_in(layout.folders(run))


def notes_in(folders: list[Path]) -> list[StagingNote]:
    return [note for folder in folders if (note := _read_note(folder))]


def has_live_ranks(staging: str) -> bool:
    records = Path(staging).glob(f"*/{layout.SPOOLS}/*/*{progress.SUFFIX}")
    return not all(map(progress.is_abandoned, records))


class Copy:
    """Copies one staging directory to where it belongs. Each call may wait for a frozen disk."""

    def __init__(self, note: StagingNote) -> None:
        self._note = note
        self._mirrors: dict[str, Mirror] = {}  # by the run's id

    def update(self, is_last: bool = False) -> bool:
        """Returns whether anything was new."""
        runs = self._runs()
        if runs:
            for left in self._mirrors.keys() - runs:
                self._withdraw(self._mirrors.pop(left).target)
        for run in runs:
            source, target = Path(self._note.staging, run), Path(self._note.home, run)
            self._mirrors.setdefault(run, Mirror(source, target))
        grown = [run for run in runs if self._update(self._mirrors[run], is_last)]
        return bool(grown)

    def finish(self) -> None:
        self.update(is_last=True)
        for mirror in self._mirrors.values():
            mirror.copy_merged()
            self._note_in(mirror.target).unlink(missing_ok=True)
        shutil.rmtree(self._note.staging, ignore_errors=True)

    def catch_up(self) -> None:
        """Copies the spools beside a living copier, which may remove its notes at any moment."""
        for run in self._runs():
            mirror = Mirror(Path(self._note.staging, run), Path(self._note.home, run))
            layout.make_run_directory(mirror.target)
            _copy_first_manifest(mirror)
            for folder in layout.folders(mirror.source):
                mirror.copy_spools(folder.name)

    def _runs(self) -> list[str]:
        """A run that its rank has left has no spools, though it may keep a note."""
        staging = self._note.staging
        return [run for run in layout.run_ids_in(staging) if layout.folders(Path(staging, run))]

    def _note_in(self, run: Path) -> Path:
        return run / layout.SPOOLS / self._note.folder / _NOTE

    def _update(self, mirror: Mirror, is_last: bool) -> bool:
        if not (note := self._note_in(mirror.target)).exists():  # the first time, or it was deleted
            mirror.forget()
            layout.make_folder(note.parent)
            replace_file(note, msgspec.json.encode(self._note))
        _copy_first_manifest(mirror)
        with ignoring(OSError):  # the copy matters more
            budget.note_free_at_home(mirror.source, mirror.target)
        folders = [folder.name for folder in layout.folders(mirror.source)]
        if len(folders) > 1 and not is_last:
            # What other nodes shipped here, they also copy themselves if they share the directory.
            theirs = {note.folder for note in unfinished_copies(mirror.target)}
            folders = [f for f in folders if f == self._note.folder or f not in theirs]
        grown = [folder for folder in folders if mirror.copy_spools(folder)]
        mirror.remove_outdated()
        return bool(grown)

    def _withdraw(self, run: Path) -> None:
        """Removes the copy, since the rank has moved its spools to the run its job agreed on."""
        shutil.rmtree(self._note_in(run).parent, ignore_errors=True)
        layout.remove_if_empty(run)


def _copy_first_manifest(mirror: Mirror) -> None:
    if not (manifest := mirror.target / layout.MANIFEST).exists():
        with ignoring(FileNotFoundError):  # the next round will find it
            replace_file(manifest, (mirror.source / layout.MANIFEST).read_bytes())


def copy_of(staging: str) -> Copy | None:
    note = _read_note(Path(staging))
    return Copy(note) if note else None


def recover(path: Path) -> None:
    """Completes a run, or a directory of runs, with what this machine has not yet copied there."""
    if disks.is_local(path):
        return
    homes = {
        str(p)
        for full in (Path(os.path.abspath(path)), path.resolve())
        for p in (full, full.parent)
    }
    # A job may have had another TMPDIR than its reader, or another path to the same directory.
    named = {note.staging for note in unfinished_copies(path)}
    for top in disks.local_temporary_directories():
        named.update(glob.glob(os.path.join(glob.escape(top), f"{_PREFIX}*")))
    for staging in filter(disks.is_local, sorted(named)):
        with ignoring(OSError):  # it has just been finished, or the directory is read-only
            note = _read_note(Path(staging))
            is_ours = note and note.staging == staging and os.stat(staging).st_uid == os.getuid()
            if note and is_ours and (note.home in homes or Path(staging, path.name).is_dir()):
                _recover(note)


def _recover(note: StagingNote) -> None:
    with open(Path(note.staging, _NOTE), "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_in_use = has_live_ranks(note.staging)
        except BlockingIOError as error:
            pass_on(error)
            is_in_use = True
        if is_in_use:
            Copy(note).catch_up()
        else:
            Copy(note).finish()

"""The merge as one function of the spools, whoever calls it and whenever."""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

import duckdb
import msgspec

from distlog.events.job import Exit
from distlog.events.ranks import MAX_RANK
from distlog.merge import attempts, excerpt, job_log, upgrade
from distlog.merge.database import connect
from distlog.merge.fold import OnProgress, fold
from distlog.merge.large_events import write_stubs
from distlog.merge.manifest import Manifest, read_manifest
from distlog.merge.rows import Rows
from distlog.merge.scratch import remove_stale, scratch_in
from distlog.store import budget, layout, progress, shared, staging, unfinished
from distlog.store.files import open_regular, replace_file, replacing
from distlog.store.layout import RunError, Segment

_QUICK_BYTES = 24 << 20


class _Spools:
    """A run's segments as they stand, with the lines that dead ranks left unfinished."""

    def __init__(self, run: Path) -> None:
        self.segments = [s for s in layout.run_segments(run) if s.size and _has_possible_rank(s)]
        self.shared = shared.of_run(run)
        self._unfinished = {
            name: content
            for folder in layout.folders(run)
            for name, content in unfinished.segments_for(folder).items()
        }
        self.sizes = {segment.name: segment.size for segment in self.segments}
        listing = "".join(f"{segment.name} {segment.size}\n" for segment in self.segments)
        listing += "".join(f"{file.name} {file.size}\n" for file in self.shared)
        listing += "".join(f"{name} {len(content)}\n" for name, content in self._unfinished.items())
        self.fingerprint = hashlib.sha256(listing.encode()).hexdigest()[:16]

    def fold(
        self, segments: list[Segment], manifest: Manifest, scratch: Path, on_progress: OnProgress
    ) -> Path:
        """Makes the Parquet file in `scratch`, and gives the manifest its writers."""
        events, folder = scratch / layout.EVENTS, scratch / layout.SPOOLS / layout.new_folder()
        segments = upgrade.segments(manifest.format, segments, folder)
        large = write_stubs(self.shared + shared.files(folder), scratch / "large.jsonl")
        segments = segments + self._unfinished_lines(scratch)
        manifest.writers = fold(segments, large, events, scratch, on_progress)
        return events

    def _unfinished_lines(self, scratch: Path) -> list[Segment]:
        (folder := scratch / "unfinished").mkdir()
        for name, content in self._unfinished.items():
            (folder / name).write_bytes(content)
        return list(filter(_has_possible_rank, layout.segments(folder)))


def _has_possible_rank(segment: Segment) -> bool:
    return (segment.writer.rank or 0) < MAX_RANK


def takes_long(run: Path) -> bool:
    """Whether a reader would first have to wait a second or more for a merge."""
    spools = _Spools(run)
    if sum(spools.sizes.values()) < _QUICK_BYTES:
        return False
    return not any(
        _holds_merge_of(folder, spools) for folder in (run, cache_dir(str(run.resolve())))
    )


def is_merged(run: Path) -> bool:
    return _holds_merge_of(run, _Spools(run))


def _holds_merge_of(folder: Path, spools: _Spools) -> bool:
    if _is_parquet(folder / layout.EVENTS):
        with contextlib.suppress(RunError):  # the cache has no spools to mend a manifest from
            return read_manifest(folder).spools == spools.fingerprint
    return False


def merge_excerpt(run: Path, extent: excerpt.Extent, scratch: Path) -> tuple[Manifest, Path]:
    """Merges a part of the run into `scratch`, and writes nothing to the run."""
    manifest, spools = read_manifest(run), _Spools(run)
    if not spools.segments:
        raise RunError(f"{run} holds no events yet.")
    chosen = excerpt.of(spools.segments, extent, scratch)
    events = spools.fold(chosen, manifest, scratch, lambda done: None)
    with connect() as db:
        _describe(manifest, Rows(db, events), spools)
    return manifest, events


def ensure_merged(
    run: Path, on_progress: OnProgress = lambda done: None, force: bool = False
) -> tuple[Manifest, Path]:
    """The run's manifest and Parquet file, made afresh where they are missing or stale."""
    staging.recover(run)
    manifest, spools = read_manifest(run), _Spools(run)
    remove_stale(run)
    if not spools.segments:
        if not (manifest.attempts and _is_parquet(run / layout.EVENTS)):
            raise RunError(f"{run} holds no events yet.")
        return manifest, run / layout.EVENTS
    if manifest.spools == spools.fingerprint and _is_parquet(run / layout.EVENTS) and not force:
        return manifest, run / layout.EVENTS
    manifest.spools = spools.fingerprint
    try:
        return _merge(manifest, run, spools, run, on_progress)
    except (OSError, duckdb.IOException):  # read-only, or full
        cached = cache_dir(str(run.resolve()))
    remove_stale(cached)
    if _holds_merge_of(cached, spools):
        return read_manifest(cached), cached / layout.EVENTS
    try:
        layout.make_run_directory(cached)
        return _merge(manifest, run, spools, cached, on_progress)
    except (OSError, duckdb.IOException) as error:
        raise RunError(f"cannot write the merge to {run} or to {cached}: {error}") from error


def cache_dir(key: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "distlog", hashlib.sha256(os.fsencode(key)).hexdigest()[:16])


def _is_parquet(path: Path) -> bool:
    try:
        with open_regular(path) as file:
            file.seek(-4, os.SEEK_END)
            return file.read() == b"PAR1"
    except OSError:
        return False


def _merge(
    manifest: Manifest, run: Path, spools: _Spools, target: Path, on_progress: OnProgress
) -> tuple[Manifest, Path]:
    budget.room_bytes(target)  # it raises on a disk that is nearly full
    with scratch_in(target) as scratch, connect() as db:
        events = spools.fold(spools.segments, manifest, scratch, on_progress)
        rows = Rows(db, events)
        _describe(manifest, rows, spools)
        _explain_drops(manifest, run, rows, spools)
        replace_file(target / layout.JOB_LOG, job_log.render(manifest, rows))
        events.replace(target / layout.EVENTS)
    # Last, since it vouches for the other two.
    replace_file(target / layout.MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    on_progress(1.0)
    return manifest, target / layout.EVENTS


def _describe(manifest: Manifest, rows: Rows, spools: _Spools) -> None:
    totals = f"SELECT count(*), min(us) / 1e6, max(us) / 1e6 FROM {rows.source}"
    [(manifest.rows, first_time, manifest.last_time)] = rows.db.execute(totals).fetchall()
    if manifest.damage and first_time:  # the files' times may be those of a copy
        manifest.created = min(manifest.created, first_time)
    manifest.events = sum(writer.events for writer in manifest.writers)
    attempts.describe(manifest, rows, spools.sizes)


def _explain_drops(manifest: Manifest, run: Path, rows: Rows, spools: _Spools) -> None:
    """Tells the events that the budget removed from those that a rank could not write."""
    states = {writer.name: state for writer, state in progress.of_run(run).items()}
    for event in rows.typed(Exit, where="contains(data, 'dropped_to_seq')"):
        if event.data.state and event.data.writer:
            states[event.data.writer] = event.data.state
    gaps = upgrade.trimmed_lanes(manifest.format, spools.segments)
    for writer in manifest.writers:
        state, lanes = states.get(writer.name), gaps.get(writer.name, [])
        if state and state.dropped_to_seq:
            # Events that were lost after the writer's last line leave no gap.
            writer.dropped = max(writer.dropped, state.dropped_to_seq - writer.events)
        elif set(lanes) <= set(layout.TRIMMED_LANES):
            writer.trimmed = lanes


def copy_spools(source: Path, target: Path) -> None:
    """Adds what `target` lacks. Spools only grow, so of two copies the longer one is right."""
    for folder in layout.folders(source):
        copy = target / layout.SPOOLS / folder.name
        layout.make_folder(copy)
        for path in folder.iterdir():
            if not layout.is_spool_file(path.name) or not path.is_file():
                continue
            there = copy / path.name
            if not there.exists() or there.stat().st_size < path.stat().st_size:
                with replacing(there) as partial:
                    shutil.copy2(path, partial)

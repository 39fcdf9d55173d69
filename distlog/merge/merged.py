"""The merge as one function of the spools, whoever calls it and whenever."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import duckdb
import msgspec

from distlog.events.job import Exit
from distlog.merge import attempts, job_log, large_events, upgrade
from distlog.merge.database import Connection, connect
from distlog.merge.excerpt import Extent
from distlog.merge.fold import OnProgress, fold
from distlog.merge.manifest import Manifest, WriterRecord, read_manifest
from distlog.merge.packing import Lines
from distlog.merge.rows import Rows
from distlog.merge.scratch import remove_stale, scratch_in
from distlog.merge.spools import Spools
from distlog.merge.unmerged import Unmerged
from distlog.store import budget, layout, progress, shared, staging
from distlog.store.files import open_regular, replace_file, replacing
from distlog.store.layout import RunError

_QUICK_BYTES = 24 << 20


def takes_long(spools: Spools) -> bool:
    """Whether a reader would first have to wait a second or more for a merge."""
    if sum(segment.size for segment in spools.segments) < _QUICK_BYTES:
        return False
    folders = spools.run, cache_dir(str(spools.run.resolve()))
    return not any(_holds_merge_of(folder, spools) for folder in folders)


def is_merged(run: Path) -> bool:
    return _holds_merge_of(run, Spools(run))


def _holds_merge_of(folder: Path, spools: Spools) -> bool:
    if _is_parquet(folder / layout.EVENTS):
        with contextlib.suppress(RunError):  # the cache has no spools to mend a manifest from
            return read_manifest(folder).spools == spools.fingerprint
    return False


def read_excerpt(
    spools: Spools, extent: Extent, db: Callable[[], Connection]
) -> tuple[Manifest, Unmerged]:
    """Reads a part of the run, and writes nothing to it. The manifest counts no events."""
    manifest = read_manifest(spools.run)
    if not spools.segments:
        raise RunError(f"{spools.run} holds no events yet.")
    events = Unmerged(spools, extent, db)
    manifest.writers = [WriterRecord.of(writer) for writer in events.writers]
    manifest.last_time = events.last_time
    attempts.describe(manifest, events, spools.sizes)
    return manifest, events


def as_they_stand(run: Path) -> Spools:
    """Lists the spools for a merge, once what dead jobs left on this host is in the run."""
    staging.recover(run)
    return Spools(run)


def ensure_merged(
    spools: Spools, on_progress: OnProgress = lambda done: None, force: bool = False
) -> tuple[Manifest, Path]:
    """The run's manifest and Parquet file, made afresh where they are missing or stale."""
    run = spools.run
    manifest = read_manifest(run)
    remove_stale(run)
    if not spools.segments:
        if not (manifest.attempts and _is_parquet(run / layout.EVENTS)):
            raise RunError(f"{run} holds no events yet.")
        return manifest, run / layout.EVENTS
    if manifest.spools == spools.fingerprint and _is_parquet(run / layout.EVENTS) and not force:
        return manifest, run / layout.EVENTS
    manifest.spools = spools.fingerprint
    try:
        return _merge(manifest, spools, run, on_progress)
    except (OSError, duckdb.IOException):  # read-only, or full
        cached = cache_dir(str(run.resolve()))
    remove_stale(cached)
    if _holds_merge_of(cached, spools):
        return read_manifest(cached), cached / layout.EVENTS
    try:
        layout.make_run_directory(cached)
        return _merge(manifest, spools, cached, on_progress)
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
    manifest: Manifest, spools: Spools, target: Path, on_progress: OnProgress
) -> tuple[Manifest, Path]:
    budget.room_bytes(target)  # it raises on a disk that is nearly full
    with scratch_in(target) as scratch, connect() as db:
        events = _fold(spools, manifest, scratch, on_progress)
        rows = Rows(db, events)
        _describe(manifest, rows, spools)
        _explain_drops(manifest, rows, spools)
        replace_file(target / layout.JOB_LOG, job_log.render(manifest, rows))
        events.replace(target / layout.EVENTS)
    # Last, since it vouches for the other two.
    replace_file(target / layout.MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    on_progress(1.0)
    return manifest, target / layout.EVENTS


def _fold(spools: Spools, manifest: Manifest, scratch: Path, on_progress: OnProgress) -> Path:
    """Makes the Parquet file in `scratch`, and gives the manifest its writers."""
    events, folder = scratch / layout.EVENTS, scratch / layout.SPOOLS / layout.new_folder()
    segments = upgrade.segments(manifest.format, spools.segments, folder)
    large = large_events.read(spools.shared + shared.files(folder))
    stubs = large_events.write_stubs(large, scratch / "large.jsonl")
    (unfinished := scratch / "unfinished").mkdir()
    for name, content in spools.unfinished.items():
        (unfinished / name).write_bytes(content)
    segments = segments + [s for s in layout.segments(unfinished) if s.writer.is_possible]
    manifest.writers = fold(Lines.of(segments), stubs, events, scratch, on_progress)
    return events


def _describe(manifest: Manifest, rows: Rows, spools: Spools) -> None:
    totals = f"SELECT count(*), min(us) / 1e6, max(us) / 1e6 FROM {rows.source}"
    [(manifest.rows, first_time, manifest.last_time)] = rows.db.execute(totals).fetchall()
    if manifest.damage and first_time:  # the files' times may be those of a copy
        manifest.created = min(manifest.created, first_time)
    manifest.events = sum(writer.events for writer in manifest.writers)
    attempts.describe(manifest, rows, spools.sizes)


def _explain_drops(manifest: Manifest, rows: Rows, spools: Spools) -> None:
    """Tells the events that the budget removed from those that a rank could not write."""
    states = {w.name: state for w, state in progress.in_folders(spools.own_folders).items()}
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

"""Exports many runs as one Parquet table for each SQL view, partitioned by day as Hive does it."""

import re
import time

from distlog.analysis.run import Run
from distlog.analysis.sql import VIEWS
from distlog.export.parquet import write_views
from distlog.merge.manifest import read_manifest
from distlog.store import layout
from distlog.store.layout import RunError

# Engines skip a file whose name begins with "." or "_", and some read ":" or "*" as syntax.
_FILE_NAME = re.compile(r"[^\W_][\w.-]{0,200}", re.ASCII)


def export(run: Run, target: str | None) -> str:
    """Files are named by the run's id, so jobs need no lock and a second export replaces them."""
    folder, manifest = target or str(run.path / layout.EXPORTS / "dataset"), read_manifest(run.path)
    if not _FILE_NAME.fullmatch(manifest.id):
        raise RunError(f"the run's id, {manifest.id!r}, cannot be a file's name")
    day = time.strftime("%Y-%m-%d", time.gmtime(manifest.created))
    names = {view: f"{view}/day={day}/{manifest.id}.parquet" for view in VIEWS}
    write_views(run, folder, names, key=manifest.id)
    return folder

from pathlib import Path

import click

from distlog.analysis.findings import examine
from distlog.analysis.locate import find_run, is_run
from distlog.analysis.wording import count
from distlog.cli import terminal
from distlog.merge.manifest import read_manifest
from distlog.merge.merged import copy_spools
from distlog.store.layout import RunError

_MANY_RANKS = 256  # from here on the checks take more than a few seconds


@click.command("merge")
@click.argument("runs", nargs=-1, metavar="[DIR]...")
def command(runs: tuple[str, ...]) -> None:
    """Merge a run again. Given several nodes' directories, add the others to the first."""
    target = find_run(runs[0] if runs else None)
    run_id = read_manifest(target).id
    sources = [_copy_in(given, run_id) for given in runs[1:]]
    for source in sources:
        copy_spools(source, target)
    record = terminal.open_record(target, force=True)
    manifest, folder = record.manifest, record.parquet.parent  # the cache, for a read-only run
    state = "complete" if manifest.complete else "incomplete; `distlog doctor` says what is missing"
    terminal.say(f"Merged {count(manifest.events, 'event')} into {folder}: {state}.")
    if manifest.most_ranks >= _MANY_RANKS and record.kept.is_kept and not record.is_running:
        terminal.say("Running the checks now, so that `doctor` and `show` find them done.")
        examine(record)


def _copy_in(given: str, run_id: str) -> Path:
    """A node's directory may hold newer runs too."""
    source = Path(given, run_id) if is_run(Path(given, run_id)) else find_run(given)
    if (found := read_manifest(source).id) != run_id:
        raise RunError(f"{given} holds run {found}, not a part of {run_id}. Nothing was merged.")
    return source

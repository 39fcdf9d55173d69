import time
from pathlib import Path

import click

from distlog.analysis.locate import default_directory, runs_in
from distlog.analysis.record import Record
from distlog.analysis.summary import Summary, summarise
from distlog.analysis.wording import duration
from distlog.cli import terminal
from distlog.store.layout import RunError

_SHOWN = 30


@click.command("runs")
@click.argument("directory", required=False, type=click.Path(path_type=Path))
@terminal.all_option
@terminal.json_option
def command(directory: Path | None, everything: bool, as_json: bool) -> None:
    """List the runs in DIRECTORY, newest first."""
    directory = directory or default_directory()
    found = runs_in(directory)
    if not found:
        raise RunError(f"{directory} holds no distlog run.")
    summaries: list[Summary] = []
    unread = 0
    for path, _ in found:
        if len(summaries) == _SHOWN and not (everything or as_json):
            unread += 1
            continue
        try:
            summaries.append(summarise(Record(path)))
        except (RunError, OSError) as error:
            click.echo(f"distlog: skipped {path.name}: {error}", err=True)
    if as_json:
        terminal.print_json({"runs": summaries})
        return
    terminal.table(
        ["run", "started", "took", "status", "ranks", "steps"],
        [
            [
                Path(run.path).name,
                time.strftime("%b %d %H:%M", time.localtime(run.started)),
                duration(run.duration_seconds),
                run.status,
                run.world_size,
                run.steps,
            ]
            for run in summaries
        ],
    )
    if unread:
        terminal.say(f"... and {unread:,} older; --all shows them.")

from pathlib import Path

import click

from distlog.analysis.locate import find_runs
from distlog.analysis.record import Record
from distlog.analysis.summary import Summary, summarise
from distlog.analysis.wording import count, duration
from distlog.cli import terminal, unexpected
from distlog.store.layout import RunError

_SHOWN = 30


@click.command("runs")
@click.argument("directory", required=False)
@click.option("--itep", is_flag=True, help="Only the runs with ITEP on.")
@terminal.all_option
@terminal.json_option
def command(directory: str | None, itep: bool, everything: bool, as_json: bool) -> None:
    """List the runs in DIRECTORY, newest first."""
    summaries: list[Summary] = []
    unread = 0
    for path in find_runs(directory):
        if len(summaries) == _SHOWN and not (everything or as_json):
            unread += 1
            continue
        try:
            summary = summarise(Record(path))
            if not itep or _itep_text(summary):
                summaries.append(summary)
        except (RunError, OSError) as error:
            click.echo(f"distlog: skipped {path.name}: {error}", err=True)
        except Exception as error:  # damage shows as any error, and must cost only its run
            click.echo(f"distlog: skipped {path.name}: {unexpected(error)}", err=True)
    if as_json:
        terminal.print_json({"runs": summaries})
        return
    terminal.table(
        ["run", "took", "status", "ranks", "steps", "ITEP"],
        [
            [
                Path(run.path).name,
                duration(run.duration_seconds),
                run.status,
                run.world_size,
                run.steps,
                _itep_text(run),
            ]
            for run in summaries
        ],
    )
    if unread:
        terminal.say(f"... and {unread:,} older; --all shows them.")


def _itep_text(run: Summary) -> str:
    on = [itep for itep in run.itep if itep["enabled"]]
    return "; ".join(
        f"{count(len(i['tables']), 'table')}, every {i['pruning_interval']}" for i in on
    )

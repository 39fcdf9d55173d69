import click

from distlog.analysis.run import load
from distlog.cli import terminal
from distlog.export import export
from distlog.merge.lines import printable


@click.command("export")
@terminal.run_argument
@click.option("--to", "name", required=True, help="perfetto, otlp, parquet or a plug-in's name.")
@click.option("-o", "--output", "target", help="A file, a directory or a URL.")
def command(run: str | None, name: str, target: str | None) -> None:
    """Write a run as a trace or as Parquet files, or send its logs to a receiver.

    Without -o, files go to the run's exports directory.
    """
    click.echo(printable(export(load(run), name, target)))

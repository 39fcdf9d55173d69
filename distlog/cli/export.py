import click

from distlog.analysis.run import load
from distlog.cli import terminal
from distlog.export import export
from distlog.merge.lines import printable


@click.command("export")
@terminal.run_argument
@click.option(
    "--to", "name", required=True, help="perfetto, otlp, parquet, tensorboard or a plug-in."
)
@click.option("-o", "--output", "target", help="A file, a directory or a URL.")
def command(run: str | None, name: str, target: str | None) -> None:
    """Write a run as a trace, Parquet or TensorBoard files, or send it to an OTLP receiver.

    Without -o, files go to the run's exports directory.
    """
    click.echo(printable(export(load(run), name, target)))

import click

from distlog.analysis.locate import find_runs
from distlog.analysis.run import load
from distlog.cli import terminal
from distlog.export import check_for_many, export
from distlog.merge.lines import printable
from distlog.store.layout import RunError


@click.command("export")
@terminal.run_argument
@click.option(
    "--to",
    "name",
    required=True,
    help="perfetto, otlp, parquet, tensorboard, dataset or a plug-in.",
)
@click.option("-o", "--output", "target", help="A file, a directory or a URL.")
@click.option(
    "--all", "everything", is_flag=True, help="Export every run in DISTLOG_DIR, or in RUN."
)
def command(run: str | None, name: str, target: str | None, everything: bool) -> None:
    """Write a run as a trace, Parquet or TensorBoard files, or send it to an OTLP receiver.

    Without -o, files go to the run's exports directory. A dataset holds many runs' Parquet files,
    partitioned for an engine such as Spark.
    """
    if not everything:
        click.echo(printable(export(load(run), name, target)))
        return
    check_for_many(name, target)
    paths, failed = find_runs(run), 0
    for path in paths:
        try:
            click.echo(printable(f"{path.name}: {export(load(path), name, target)}"))
        except RunError as error:
            failed += 1
            click.echo(printable(f"distlog: skipped {path.name}: {error}"), err=True)
    if failed:
        raise RunError(f"{failed:,} of {len(paths):,} runs could not be exported.")

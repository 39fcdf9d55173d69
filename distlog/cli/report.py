import contextlib
from pathlib import Path

import click

from distlog.cli import terminal
from distlog.merge.merged import cache_dir
from distlog.report import render
from distlog.store.files import replace_file

_NAME = "report.html"


@click.command("report")
@terminal.run_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help=f"Where to write it.  [default: {_NAME} in the run's directory]",
)
@click.option("--against", metavar="RUN", help="Add what changed since this other run.")
def command(run: str | None, output: Path | None, against: str | None) -> None:
    """Write a run as one HTML file that opens offline, and print its path."""
    record = terminal.open_record(run)
    page = render(record, None if against is None else terminal.open_record(against))
    # Nobody would look for a report in the cache, where the copy of a remote run lies.
    if not output and not record.path.resolve().is_relative_to(cache_dir("").parent.resolve()):
        with contextlib.suppress(OSError):  # read-only, or full
            replace_file(record.path / _NAME, page)
            click.echo((record.path / _NAME).absolute())
            return
    target = output or Path()
    target = target / _NAME if target.is_dir() else target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(page)
    except OSError as error:
        raise click.ClickException(f"cannot write {target}: {error.strerror}.") from error
    click.echo(target.absolute())

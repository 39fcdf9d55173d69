"""This is the `distlog` command. Each subcommand is a module here, loaded when it is used."""

import gc
import io
import os
import sys
import traceback
from importlib import import_module
from typing import Any

import click

from distlog.store.layout import RunError

_BY_QUESTION = {
    "What ran, and what is running?": ("runs", "show", "top", "logs", "events"),
    "Why did it fail or hang?": ("doctor", "collectives"),
    "Is it learning what I think?": ("metrics", "tensors", "ids", "evictions"),
    "Where does the time go, and what changed?": ("perf", "diff"),
    "How are the tables sharded, and what would be better?": ("plan", "replan"),
    "How do I share runs, or ask my own question?": ("report", "sql", "export"),
    "Does it work here, and how do I keep runs in order?": ("check", "merge", "clean"),
}
_COMMANDS = [name for names in _BY_QUESTION.values() for name in names]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> Any:
        return import_module(f"distlog.cli.{name}").command if name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        column = max(map(len, _COMMANDS))
        for question, names in _BY_QUESTION.items():
            formatter.write(f"\n{question}\n")
            commands = {name.ljust(column): self.get_command(ctx, name) for name in names}
            with formatter.indentation():
                formatter.write_dl([(n, c.get_short_help_str(200)) for n, c in commands.items()])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="torch-distlog")
def distlog() -> None:
    """Read the runs that DISTLOG=1 records.

    RUN is a run's directory or name, or a directory of runs (then the newest). Without it, a
    command takes the newest run in DISTLOG_DIR, or in ./distlog-runs.
    """


def main() -> None:
    if recorder := sys.modules.get("distlog.recording.recorder"):
        recorder.switch_off()  # DISTLOG=1 is exported in this shell, but this is no job
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's text may not fit this terminal
    gc.set_threshold(100_000)  # a large run is millions of objects, and none is in a cycle
    try:
        sys.exit(distlog.main(sys.argv[1:] or ["--help"], standalone_mode=False))
    except click.Abort:
        sys.exit(130)
    except (click.ClickException, RunError, OSError) as error:
        text = error.format_message() if isinstance(error, click.ClickException) else str(error)
        _fail(text)
    except getattr(sys.modules.get("duckdb"), "Error", ()) as error:
        _fail(f"cannot merge the run: {error}")
    except Exception as error:  # any of a run's numbers may be damaged, and few have a limit
        _fail(unexpected(error))


def unexpected(error: Exception) -> str:
    """Says in one line what a report of the error needs."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__} at {os.path.basename(frame.filename)}:{frame.lineno}: {error}."
        " Either the run is damaged, or this is a bug in distlog."
    )


def _fail(text: str) -> None:
    os.write(2, f"distlog: {' '.join(text.splitlines())}\n".encode(errors="backslashreplace"))
    sys.exit(2)

"""The `distlog` command. Each module here is one command, loaded when it is used."""

import io
import os
import sys
from importlib import import_module
from typing import Any

import click

from distlog.store.layout import RunError

_COMMANDS = (
    "runs",
    "show",
    "doctor",
    "collectives",
    "metrics",
    "perf",
    "top",
    "logs",
    "events",
    "plan",
    "diff",
    "replan",
    "ids",
    "evictions",
    "tensors",
    "sql",
    "report",
    "export",
    "merge",
    "clean",
    "check",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> Any:
        return import_module(f"distlog.cli.{name}").command if name in _COMMANDS else None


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
    try:
        sys.exit(distlog.main(sys.argv[1:] or ["--help"], standalone_mode=False))
    except click.Abort:
        sys.exit(130)
    except (click.ClickException, RunError, OSError) as error:
        text = error.format_message() if isinstance(error, click.ClickException) else str(error)
        _fail(text)
    except getattr(sys.modules.get("duckdb"), "Error", ()) as error:
        _fail(f"cannot merge the run: {error}")


def _fail(text: str) -> None:
    os.write(2, f"distlog: {' '.join(text.splitlines())}\n".encode(errors="backslashreplace"))
    sys.exit(2)

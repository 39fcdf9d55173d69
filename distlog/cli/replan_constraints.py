"""Prints the constraints of `replan`: those that were saved, or as Python for the script."""

import shlex
from pathlib import Path

import click
import msgspec

from distlog.analysis.plans import SourcedPlan
from distlog.cli import terminal
from distlog.events.advice import ConstraintsFile
from distlog.merge.lines import printable
from distlog.replan.request import Changes
from distlog.replan.search import Replanned


def print_file(path: Path, file: ConstraintsFile, changes: Changes, is_needless: bool) -> None:
    rows = [["(all)", f"batch_size={file.batch_size}"]] if file.batch_size else []
    for name, fields in file.tables.items():
        given = (f"{field}={value}" for field, value in msgspec.to_builtins(fields).items())
        rows.append([name, ", ".join(given)])
    if rows:
        over = ", over the script's own" if file.override else ""
        terminal.heading(f"Saved these constraints{over}")
        terminal.table(["table", "constraints"], rows)
    else:
        terminal.heading("Saved a file with no constraints, which leaves the plan as it is.")
    if not changes.keeps_job:
        terminal.say("The file holds no topology and no table sizes. The script must give them.")
    if is_needless:
        terminal.heading("The next run does not need this file, since it would gain no time.")
        return
    terminal.heading("For the next run, add to DISTLOG=1:")
    click.echo(printable(f"DISTLOG_CONSTRAINTS={shlex.quote(str(path.absolute()))}"))


def print_script(recorded: SourcedPlan, result: Replanned, is_needless: bool) -> None:
    if is_needless:
        terminal.say("The constraints below would gain no time, so the script can stay as it is.")
    else:
        terminal.say("--save FILE writes the constraints for DISTLOG_CONSTRAINTS, with no edit.")
    terminal.heading("For the script:")
    lines = [result.best.replayed.source]
    lines.append(
        f"# EmbeddingShardingPlanner(..., batch_size={result.best.plan.batch_size},"
        " constraints=constraints)"
    )
    before = {config.name: config.optimizer for config in recorded.configs.values()}
    added = {
        (config.optimizer, config.module): None
        for config in result.best.replayed.sourced.configs.values()
        if config.optimizer != before.get(config.name)
    }
    lines += [
        f"# First: _apply_optimizer_in_backward({optimizer}, model.{module}.parameters(), ...)"
        for optimizer, module in added
    ]
    click.echo(printable("\n".join(lines)))

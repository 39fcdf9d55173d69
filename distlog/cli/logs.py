import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from distlog.analysis.live_log import LiveLog
from distlog.analysis.locate import find_run
from distlog.cli import terminal
from distlog.merge import levels
from distlog.merge.database import literal
from distlog.merge.lines import LOG_KINDS, Entry, printable_json
from distlog.settings import parse_level
from distlog.store import layout, progress


@click.command("logs")
@terminal.run_argument
@terminal.rank_option
@click.option(
    "--level", type=parse_level, default="0", metavar="LEVEL", help="The lowest level to show."
)
@terminal.step_option
@click.option(
    "--grep", "pattern", default="", help="Only lines that match this regular expression."
)
@terminal.attempt_option
@click.option("-f", "--follow", is_flag=True, help="Follow a running job until it ends.")
@terminal.json_option
def command(
    run: str | None,
    ranks: list[int],
    level: int,
    steps: tuple[int, int] | None,
    pattern: str,
    attempt: int | None,
    follow: bool,
    as_json: bool,
) -> None:
    """Print log records, warnings, printed lines and exceptions."""
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise click.BadParameter(f"{pattern!r}: {error}", param_hint="--grep") from error

    def wanted(entry: Entry) -> bool:
        in_steps = not steps or (entry.step is not None and steps[0] <= entry.step <= steps[1])
        in_attempt = attempt in (None, entry.attempt)
        return entry.levelno >= level and in_steps and in_attempt and bool(search(entry.text))

    if follow:
        entries = _follow(find_run(run), LiveLog(find_run(run), ranks, wanted))
    else:
        record = terminal.open_record(run)
        terminal.check_ranks(record, ranks)
        where = f"{levels.NUMBER_SQL} >= {level}"
        if re.fullmatch(r"[A-Za-z0-9_ ]+", pattern) and pattern not in "being handled":
            where += f" AND contains(data, {literal(pattern)})"  # spares Python most rows
        events = record.events(LOG_KINDS, ranks, steps, attempt, where)
        entries = filter(
            wanted, (Entry.of(e.time, e.attempt, e.ranks, e.step, e.kind, e.data) for e in events)
        )
    shown_attempt = 0
    for entry in entries:
        if entry.attempt > shown_attempt and not as_json:
            shown_attempt = entry.attempt
            sys.stdout.write(f"# attempt {shown_attempt}\n")
        sys.stdout.write(printable_json(entry) + "\n" if as_json else entry.log_text())
        if follow:
            sys.stdout.flush()
    sys.stdout.flush()


def _follow(run: Path, log: LiveLog) -> Iterator[Entry]:
    while True:
        yield from log.poll()
        if log.has_ended or _is_quiet(run):
            while rest := log.poll(ending=True):
                yield from rest
            return
        time.sleep(0.25)


def _is_quiet(run: Path) -> bool:
    """Tells whether the job is gone: ranks rewrite their progress records while they live."""
    files = [path for folder in layout.folders(run) for path in folder.glob(f"*{progress.SUFFIX}")]
    written = max(path.stat().st_mtime for path in [*files, run / layout.MANIFEST])
    return time.time() - written > terminal.QUIET_SECONDS

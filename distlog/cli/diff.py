import re

import click
import msgspec

from distlog.analysis.plans import SourcedPlan, current_plan
from distlog.analysis.plans.diff import Change, Diff, diff
from distlog.analysis.timing import wording
from distlog.analysis.timing.comparing import Comparison, compare
from distlog.analysis.wording import count, listing
from distlog.cli import terminal
from distlog.cli.plan_text import print_moves, print_ranks
from distlog.store.layout import RunError

_SHOWN_CHANGES, _SHOWN_FIGURES = 12, 12


def _share(text: str) -> float:
    match = re.fullmatch(r"(\d{1,6}(?:[.,]\d+)?|\.\d+) *(%?)", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a percentage such as 5%")
    percent = float(match[1].replace(",", "."))
    if 0 < percent < 1 and not match[2]:
        raise ValueError(
            f"{text!r} could mean {percent:g}% or {percent * 100:g}%: add the percent sign"
        )
    return percent / 100


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option(
    "--fail-slower",
    "limit",
    metavar="PERCENT",
    callback=terminal.parsed_by(_share),
    help="Exit with 1 if B is slower than A by more than PERCENT, and by more than the runs'"
    " noise.",
)
@terminal.all_option
@terminal.json_option
def command(a: str, b: str, limit: float | None, everything: bool, as_json: bool) -> int:
    """Compare runs A and B: their set-up, speed, memory, metrics and plans."""
    records = terminal.open_record(a), terminal.open_record(b)
    comparison = compare(*records)
    before, after = map(current_plan, records)
    versions = records[0].manifest.versions, records[1].manifest.versions
    plans = diff(before, after, versions) if before and after else Diff([], [], [], None)
    if as_json:
        terminal.print_json(msgspec.structs.asdict(plans) | msgspec.structs.asdict(comparison))
    else:
        _print_comparison(comparison, everything)
        if before and after:
            _print_plans(plans, before, after, everything)
        elif before or after:
            terminal.heading(f"Only {'A' if before else 'B'} has a sharding plan.")
    return 0 if limit is None else _gate(comparison, limit)


def _gate(comparison: Comparison, limit: float) -> int:
    if not (speed := comparison.speed):
        raise RunError("--fail-slower cannot judge these runs: one has too few timed steps.")
    has_failed = speed.slower_by > limit and not speed.is_within_noise
    verdict = "fails" if has_failed else "passes"
    click.echo(f"distlog: --fail-slower {limit * 100:g}% {verdict}. {speed.sentence()}", err=True)
    return int(has_failed)


def _print_changes(name: str, changes: list[Change], everything: bool) -> None:
    if changes:
        rows = [[change.name, *change.texts()] for change in changes]
        terminal.table([name, "A", "B"], rows, None if everything else _SHOWN_CHANGES)


def _print_comparison(comparison: Comparison, everything: bool) -> None:
    terminal.say(f"{count(len(comparison.setup), 'setting')} changed", bold=True)
    _print_changes("setting", comparison.setup, everything)
    for reason in comparison.not_compared:
        terminal.say(f"Not compared: {reason}.")
    if comparison.speed:
        terminal.heading(comparison.speed.sentence())
    for subject, rows in wording.compared(comparison).items():
        if rows:
            if not (subject == "Speed" and comparison.speed):
                click.echo()
            headers = [subject.lower(), "A", "B", "change"]
            terminal.table(headers, rows, None if everything else _SHOWN_FIGURES)


def _print_plans(found: Diff, before: SourcedPlan, after: SourcedPlan, everything: bool) -> None:
    terminal.heading(f"{count(len(found.inputs), 'input')} changed for the planner")
    _print_changes("input", found.inputs, everything)
    failed = [name for name, sourced in (("A", before), ("B", after)) if sourced.plan.error]
    if failed:
        terminal.heading(
            f"The planner found no plan in {listing(failed)}; `distlog doctor` says why."
        )
        return
    print_moves(found.tables, ("A", "B"), everything)
    if found.tables or any(change.before != change.after for change in found.ranks):
        terminal.heading("Per rank, from A to B")
        print_ranks(found.ranks, before.plan, after.plan, everything)
    if found.gain:
        terminal.heading(f"B was given {found.gain.file}")
        terminal.fields(found.gain.facts())

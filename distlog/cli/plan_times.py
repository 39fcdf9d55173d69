"""Prints the part of `plan` that says what the tables cost in time."""

import click

from distlog.analysis.plans import Plan, time_view
from distlog.analysis.plans.labels import labels
from distlog.analysis.plans.time_view import Timed
from distlog.cli import terminal

_SHOWN_RANKS, _SHOWN_TABLES = 8, 10


def print_times(plan: Plan, everything: bool) -> None:
    if not (ranks := time_view.of_ranks(plan)):
        return
    terminal.heading(time_view.title(plan))
    terminal.table(
        ["rank", *time_view.TERMS],
        [[rank, *(one.text for one in times)] for rank, times in ranks],
        None if everything else _SHOWN_RANKS,
    )
    terminal.say(f"{time_view.RANKS_NOTE} {time_view.summary(plan)}".strip())
    tables = time_view.of_tables(plan)
    label = labels(table.key for table in plan.tables)
    click.echo()
    terminal.table(
        ["table", "lookups and backward", "share", "figure"],
        [
            [
                label[one.table.key],
                Timed(one.ms, one.estimated_ms).text,
                f"{one.share:.0%}",
                one.source,
            ]
            for one in tables
        ],
        None if everything else _SHOWN_TABLES,
    )
    if any(one.table.is_apportioned for one in tables):
        terminal.say(time_view.APPORTIONED_NOTE)

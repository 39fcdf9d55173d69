"""Shows what the tables cost in time, beside the planner's estimates."""

from collections.abc import Mapping

from distlog.analysis.plans import Plan, time_view
from distlog.analysis.plans.shapes import Key
from distlog.analysis.wording import number
from distlog.report.blocks import Note, Row, Section, figure, percent


def add(section: Section, plan: Plan, names: Mapping[Key, str]) -> None:
    if not (ranks := time_view.of_ranks(plan)):
        return
    section.add_grid(
        time_view.title(plan),
        ["Rank", *map(str.capitalize, time_view.TERMS)],
        (
            Row([figure(rank), *((one.text, one.measured_ms) for one in times)])
            for rank, times in ranks
        ),
        command="distlog plan --all",
    )
    section.blocks.append(Note(f"{time_view.RANKS_NOTE} {time_view.summary(plan)}".strip()))
    tables = time_view.of_tables(plan)
    section.add_grid(
        "Each table's lookups and backward pass",
        ["Table", "ms a step", "Est. ms", "Share", "Figure"],
        (
            Row(
                [
                    names[one.table.key],
                    figure(one.ms, number),
                    figure(one.estimated_ms, number),
                    figure(one.share, percent),
                    one.source,
                ]
            )
            for one in tables
        ),
        command="distlog plan --all",
    )
    if any(one.table.is_apportioned for one in tables):
        section.blocks.append(Note(time_view.APPORTIONED_NOTE))

"""Shows the merged log, or as much of it as the page has room for."""

import itertools
import time
from typing import NamedTuple

from distlog.analysis.findings import diagnose
from distlog.analysis.record import Record
from distlog.analysis.wording import count
from distlog.events.ranks import format_ranks
from distlog.merge import levels
from distlog.merge.lines import FOR_PEOPLE, Entry, printable
from distlog.report.blocks import Block, Section, cut, fit
from distlog.report.chosen_ranks import chosen_ranks
from distlog.settings import LEVELS

_LOG_BYTES, _MOST_LINES, _LINE_CHARACTERS = 6_000_000, 60_000, 8000
_MOST_DELAYS = 120_000
_LATEST_US = 10**17  # a damaged time must still be a date


class PageLine(NamedTuple):
    number: int  # in the whole log, from 1, so that the page can mark the gaps
    us: int
    utc_offset_seconds: int
    attempt: int
    ranks: str
    step: int | None
    level: str
    levelno: int
    text: str
    delays_us: dict[int, int]  # by rank, where it wrote the line later than the first rank did


class Log(Block):
    lines: list[PageLine]
    total: int
    attempts: int
    timed_ranks: list[int]  # those whose delays are here; empty for all


def section(record: Record) -> Section:
    made = Section("log", "Log")
    query = f"SELECT count(*) FROM {record.rows.source} WHERE {FOR_PEOPLE}"
    [(total,)] = record.rows.fetch(query)
    if not total:
        return made
    rows = _by_worth(record)
    chosen = f"file_row_number IN (SELECT unnest('{rows}'::BIGINT[]))"
    numbering = f"""SELECT file_row_number, row_number() OVER (ORDER BY file_row_number), us
        FROM {record.rows.source} WHERE {FOR_PEOPLE} QUALIFY {chosen} ORDER BY 1"""
    timed_ranks, delays = _delays(record, chosen)
    events = record.rows.events(chosen, "ORDER BY file_row_number")
    lines, long = {}, set()
    for (row, number, us), event in zip(record.rows.fetch(numbering), events, strict=True):
        entry = Entry.of(event.time, event.attempt, event.ranks, event.step, event.kind, event.data)
        lines[row] = _line(number, us, entry, delays.get(row, {}))
        if len(entry.text) > _LINE_CHARACTERS:
            long.add(number)
    kept = sorted(fit((lines[row] for row in rows), _LOG_BYTES))
    made.lead = f"{count(total, 'line')}. A line that several ranks wrote is shown once."
    made.blocks.append(Log(kept, total, len(record.manifest.attempts), timed_ranks))
    if len(kept) < total:
        made.left_out.append(
            f"{total - len(kept):,} of the log's {total:,} lines are left out. Errors, warnings,"
            " the last lines of ranks at fault, and the log's start and end were kept first."
            " `distlog logs` searches them all."
        )
    if shortened := sum(line.number in long for line in kept):
        made.left_out.append(
            f"The middle of {count(shortened, 'long line')} is left out. `distlog logs` has it."
        )
    return made


def _line(number: int, us: int, entry: Entry, delays_us: dict[int, int]) -> PageLine:
    us = min(max(us, 0), _LATEST_US)
    when = (us, time.localtime(us / 1e6).tm_gmtoff, entry.attempt)
    text, level = printable(cut(entry.text, _LINE_CHARACTERS)), printable(entry.level[:40])
    ranks = format_ranks(entry.ranks)
    return PageLine(number, *when, ranks, entry.step, level, entry.levelno, text, delays_us)


def _delays(record: Record, chosen: str) -> tuple[list[int], dict[int, dict[int, int]]]:
    """Returns the ranks whose own times fit on the page, and their delays by row."""
    shared = f"FROM {record.rows.source} WHERE len(ranks) > 1 AND {chosen}"
    [(lines, delays)] = record.rows.fetch(f"SELECT count(*), sum(len(ranks) - 1) {shared}")
    ranks = chosen_ranks(record, _MOST_DELAYS // lines) if (delays or 0) > _MOST_DELAYS else []
    wanted = f"rank IN {ranks}" if ranks else "true"
    query = f"""FROM (
        SELECT file_row_number, unnest(ranks) AS rank, unnest(delays_us) AS delay {shared}
    ) WHERE delay != 0 AND {wanted}"""
    found: dict[int, dict[int, int]] = {}
    for row, rank, delay in record.rows.fetch(query):
        found.setdefault(row, {})[rank] = delay
    return ranks, found


def _by_worth(record: Record) -> list[int]:
    """Lists the numbers of the log's rows in the merge, the most wanted first.

    The lists take turns, so that a flood of warnings cannot push out the end of the log.
    """
    grave = [f"{levels.NUMBER_SQL} >= {LEVELS[name]}" for name in ("ERROR", "WARNING")]
    wishes = list(itertools.product([*grave, "true"], ["ASC", "DESC"]))
    if findings := diagnose(record):
        wishes.append((f"list_has_any(ranks, {findings[0].ranks}::INTEGER[])", "DESC"))
    lists = [
        list(
            record.rows.fetch(
                f"""SELECT file_row_number FROM {record.rows.source}
            WHERE {FOR_PEOPLE} AND ({condition})
            ORDER BY file_row_number {order} LIMIT {_MOST_LINES}"""
            )
        )
        for condition, order in wishes
    ]
    turns = itertools.chain.from_iterable(itertools.zip_longest(*lists))
    return [row for (row,) in dict.fromkeys(filter(None, turns))][:_MOST_LINES]

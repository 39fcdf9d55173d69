import click

from distlog.analysis.training.ids import TableIds, table_ids
from distlog.analysis.wording import count, listing
from distlog.cli import terminal
from distlog.events.ranks import format_ranks
from distlog.store.layout import RunError

_SHOWN_TABLES, _SHOWN_ROWS = 40, 10
_HOTTEST = 10


@click.command("ids")
@terminal.run_argument
@click.option("--table", "name", help="Show this table's hottest ids, shards and miss rates.")
@terminal.all_option
@terminal.json_option
def command(run: str | None, name: str | None, everything: bool, as_json: bool) -> None:
    """Show which ids each table got, in a run with DISTLOG_IDS=1."""
    known = table_ids(terminal.open_record(run))
    tables = [table for table in known if name in (None, table.name)]
    if known and not tables:
        raise RunError(
            f"{name} was not profiled. The profiled tables are {listing(t.name for t in known)}."
        )
    if as_json:
        terminal.print_json({"tables": tables})
    elif not tables:
        terminal.say(
            "No ids were profiled. Run the job with DISTLOG_IDS=1 to profile its sharded tables."
        )
    else:
        _print_tables(tables, None if everything else _SHOWN_TABLES)
        if name:
            for table in tables:
                _print_details(table, None if everything else _SHOWN_ROWS)
        else:
            terminal.say("--table NAME shows a table's hottest ids, shards and miss rates.")


def _print_tables(tables: list[TableIds], most: int | None) -> None:
    headers = ["table", "rows", "lookups", "distinct ids", "for 99%", "seen once"]
    rows = [
        [
            table.name,
            *(f"{n:,}" for n in (table.rows, table.lookups, table.distinct_ids)),
            f"{table.rows_for_99_percent:,}",
            f"{table.new_id_share:.1%}",
            f"{sum(share for _, share in table.hot_ids[:_HOTTEST]):.1%}",
            f"{max(shard.share for shard in table.shards):.1%}" if table.shards[1:] else "",
        ]
        for table in tables
    ]
    terminal.table([*headers, f"top {_HOTTEST}", "top shard"], rows, most)
    terminal.say(
        '"for 99%" is the size of a ZCH or ITEP table that would keep 99% of these lookups. The'
        ' percentages are shares of the lookups. If "seen once" is high, a longer run will see more'
        " distinct ids."
    )


def _print_details(table: TableIds, most: int | None) -> None:
    if not table.lookups:
        return
    terminal.heading("The hottest ids")
    terminal.table(["id", "lookups"], [[i, f"{share:.2%}"] for i, share in table.hot_ids], most)
    if table.shards[1:]:
        terminal.heading(count(len(table.shards), "row-wise shard"))
        rows = [
            [f"{s.row_offset:,}", format_ranks(s.ranks), f"{s.share:.1%}", f"{s.distinct_ids:,}"]
            for s in sorted(table.shards, key=lambda shard: -shard.share)
        ]
        terminal.table(["first row", "ranks", "lookups", "distinct ids"], rows, most)
    if table.miss_rate:
        terminal.heading("An LRU cache, which starts empty")
        points = table.miss_rate[::-4][::-1] if most else table.miss_rate
        rows = [[f"{n:,}", f"{n / table.rows:.2%}", f"{rate:.1%}"] for n, rate in points]
        terminal.table(["rows", "of the table", "misses"], rows)

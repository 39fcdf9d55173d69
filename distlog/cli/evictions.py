import click

from distlog.analysis.training import remapping
from distlog.analysis.training.evictions import TableEvictions, evictions
from distlog.analysis.wording import listing, size
from distlog.cli import terminal
from distlog.store.layout import RunError

_SHOWN_TABLES, _SHOWN_TIMELINES, _SHOWN_PASSES = 40, 3, 10


@click.command("evictions")
@terminal.run_argument
@click.option("--table", "name", help="Only this table, with every pass.")
@terminal.all_option
@terminal.json_option
def command(run: str | None, name: str | None, everything: bool, as_json: bool) -> None:
    """Show what ITEP and ZCH evicted from each table, pass by pass."""
    record = terminal.open_record(run)
    known = evictions(record)
    tables = [table for table in known if name in (None, table.name)]
    if known and not tables:
        raise RunError(
            f"{name} is not a pruned table. The pruned tables are {listing(t.name for t in known)}."
        )
    if as_json:
        terminal.print_json({"tables": tables})
        return
    terminal.fields(remapping.described(record))
    if not tables:
        terminal.say("This run has no ITEP table, and no ZCH table has had an eviction pass.")
        return
    terminal.table(
        ["table", "method", "rows", "ids", "passes", "evicted", "in use", "no own row", "saved"],
        [
            [
                table.name,
                table.method,
                f"{table.rows:,}",
                f"{table.logical_rows:,}" if table.logical_rows else "-",
                len(table.passes),
                f"{table.evicted_rows:,}",
                _percent(table.occupancy),
                _percent(table.unmapped_share),
                size(table.saved_bytes),
            ]
            for table in tables
        ],
        None if everything else _SHOWN_TABLES,
    )
    terminal.say(
        '"no own row" is the share of looked-up ids that went to a shared or overflow row.'
    )
    _print_shards(tables, None if everything else _SHOWN_PASSES)
    timelines = [table for table in tables if table.passes]
    for table in timelines[: None if everything else _SHOWN_TIMELINES]:
        _print_timeline(table, whole=everything or name is not None)
    if len(timelines) > _SHOWN_TIMELINES and not everything:
        terminal.say("--table NAME shows another table's passes.")


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _print_shards(tables: list[TableEvictions], most: int | None) -> None:
    split = [table for table in tables if table.method != "itep" and len(table.shards) > 1]
    shards = [(table.name, shard) for table in split for shard in table.shards]
    if not shards:
        return
    terminal.heading("ZCH's shards, which fill independently")
    rows = [
        [name, s.rank, f"{s.rows:,}", *map(_percent, (s.ids_share, s.occupancy, s.unmapped_share))]
        for name, s in sorted(shards, key=lambda pair: -(pair[1].unmapped_share or 0))
    ]
    terminal.table(["table", "rank", "rows", "of the ids", "in use", "no own row"], rows, most)


def _print_timeline(table: TableEvictions, whole: bool) -> None:
    passes = table.passes if whole else table.passes[-_SHOWN_PASSES:]
    cut = (
        f", the last {len(passes)} of {len(table.passes):,} passes"
        if passes != table.passes
        else ""
    )
    terminal.heading(table.name + cut)
    restarted = any(item.attempt for item in table.passes)
    resumed = any(item.step != item.iteration for item in table.passes)
    terminal.table(
        ["attempt", "step", "iteration", "evicted", "of rows", "in use", "no own row", "reset"],
        [
            [
                item.attempt if restarted else "",
                "-" if item.step is None else item.step,
                item.iteration if resumed else "",
                f"{item.evicted_rows:,}",
                _percent(item.evicted_share),
                _percent(item.occupancy),
                _percent(item.unmapped_share),
                {True: "yes", False: "no", None: ""}[item.resets_rows],
            ]
            for item in passes
        ],
    )

"""Shows which ids each table got."""

from distlog.analysis.record import Record
from distlog.analysis.training.ids import TableIds, table_ids
from distlog.analysis.wording import count
from distlog.report import charts
from distlog.report.blocks import Chart, Row, Section, View, facts, figure, percent

_COLUMNS = ["Table", "Rows", "Lookups", "Distinct ids", "For 99%", "Seen once", "Hottest id"]


def section(record: Record) -> Section:
    tables = record.derived(table_ids)
    made = Section("ids", "Ids", f"The ids of {count(len(tables), 'table')}, over all ranks.")
    if drawn := [table for table in tables if table.miss_rate][: len(charts.COLOURS)]:
        caption = "The share of lookups that an LRU cache of so many rows misses, starting empty."
        made.blocks.append(Chart("Miss rate", caption, [_miss_rates(drawn)]))
    if len(tables) > len(charts.COLOURS):
        made.left_out.append(
            f"The miss rates are those of the {len(drawn)} busiest tables."
            " `distlog ids --table NAME` shows any."
        )
    made.add_grid("Tables' ids", _COLUMNS, map(_row, tables), command="distlog ids --all")
    return made


def _miss_rates(tables: list[TableIds]) -> View:
    view = charts.over_steps("Miss rate", {t.name: [*t.miss_rate] for t in tables}, charts.SHARE)
    view.layout["xaxis"] = {"title": {"text": "cached rows"}, "type": "log"}
    return view


def _row(table: TableIds) -> Row:
    counts = (table.rows, table.lookups, table.distinct_ids, table.rows_for_99_percent)
    shares = (table.new_id_share, table.hot_ids[0][1] if table.hot_ids else None)
    shards = sorted(table.shards, key=lambda shard: -shard.share)[:8] if table.shards[1:] else []
    details = [
        ("Hottest ids", ", ".join(f"{i} ({percent(share)})" for i, share in table.hot_ids[:10])),
        ("Busiest shards", ", ".join(f"rank {s.ranks[0]} ({percent(s.share)})" for s in shards)),
    ]
    cells = [table.name, *map(figure, counts), *(figure(share, percent) for share in shares)]
    return Row(cells, [facts(details)])

"""Many runs as partitioned Parquet, and `export --all`."""

import json
from pathlib import Path

import duckdb
import pytest
from launching import cli
from made_up import MadeUp
from servers import ftp

from distlog.analysis.sql import VIEWS
from distlog.store.layout import RunError

LAST_SECOND_OF_2025 = 1_767_225_599


def add_run(name, made, **manifest):
    path = made.load().path
    identity = json.loads((path / "manifest.json").read_text())
    (path / "manifest.json").write_text(json.dumps(identity | manifest))
    Path("runs").mkdir(exist_ok=True)
    path.rename(Path("runs", name))


def test_runs_share_tables_by_day_and_id_and_a_second_export_adds_no_row(tmp_path):
    add_run("renamed", MadeUp(), id="fine", created=LAST_SECOND_OF_2025)
    add_run("b", MadeUp(4).raises(1, "bad batch"), id="broken", created=LAST_SECOND_OF_2025 + 1)
    with ftp(tmp_path / "store", "secret") as url:
        assert "secret" not in cli("export", "--all", "--to", "dataset", "-o", url)
    cli("export", "runs/b", "--to", "dataset", "-o", "store/runs")
    root = tmp_path / "store/runs"
    files = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}
    parts = ("day=2025-12-31/fine.parquet", "day=2026-01-01/broken.parquet")
    assert files == {f"{view}/{part}" for view in VIEWS for part in parts}
    query = f"""SELECT day::VARCHAR, run, world_size, code, ranks FROM '{root}/runs/*/*.parquet'
        LEFT JOIN (FROM '{root}/findings/*/*.parquet' WHERE severity = 'error') USING (day, run)
        ORDER BY day"""
    assert duckdb.sql(query).fetchall() == [
        ("2025-12-31", "fine", 2, None, None),
        ("2026-01-01", "broken", 4, "crash", [1]),
    ]


def test_a_run_that_cannot_be_exported_is_counted_and_costs_no_other():
    add_run("good", MadeUp(), id="good", created=0)
    add_run("odd", MadeUp(), id="../../odd")
    add_run("newer", MadeUp(), format=99)
    with pytest.raises(RunError, match="2 of 3 runs could not be exported"):
        cli("export", "--all", "--to", "dataset", "-o", "tables")
    assert {path.name for path in Path().rglob("*.parquet")} == {"events.parquet", "good.parquet"}


def test_runs_are_kept_from_overwriting_each_other():
    with pytest.raises(RunError, match=r"put \{run\} in -o"):
        cli("export", "--all", "--to", "parquet", "-o", "tables")

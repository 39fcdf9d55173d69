"""`distlog sql` and `Run.sql`."""

import csv
import datetime
import http.server
import io
import json
import logging
import re
import shutil
from pathlib import Path

import click
import pytest
import torch
from click.testing import CliRunner
from launching import JOBS, cli, cli_json, forked
from servers import serving

import distlog
from distlog.analysis.sql import VIEWS
from distlog.cli import distlog as commands
from distlog.store.layout import RunError

DOCS = (Path(__file__).parents[2] / "docs" / "sql.md").read_text()
QUERIES = re.findall(r"```sql\n(.*?)```", DOCS, re.DOTALL)
AWKWARD = "it's \"odd\", \x1b[2J'; DROP VIEW logs; --\nand long"


def failing(rank):
    for step in range(3):
        distlog.step(step)
        distlog.event("train", loss=step + rank)
    logging.warning(AWKWARD)
    if rank == 1:
        raise ValueError("bad batch")


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    home = tmp_path_factory.mktemp("it's [a] team")
    forked(JOBS / "pruned_model.py", "--sharding", "table_wise", name="pruned", dir=home)
    forked(JOBS / "click_model.py", "--steps", 4, name="click", dir=home, watch="*")
    distlog.testing.run_ranks(failing, 2, check=False, dir=home)
    return home


def run_of(team, name):
    [path] = team.glob(f"*-{name}-*")
    return distlog.load(path)


@pytest.mark.parametrize("query", QUERIES)
def test_each_documented_query_finds_something(team, query):
    assert cli_json("sql", "--all", team, query)


def test_one_query_finds_the_itep_tables_that_evicted_most(team, monkeypatch):
    monkeypatch.setenv("DISTLOG_DIR", str(team))
    assert cli_json("sql", "--all", QUERIES[0]) == [
        {"name": "pruned", "table_name": "t_item_id", "evicted": 623},
        {"name": "pruned", "table_name": "t_user_id", "evicted": 301},
    ]


def test_a_folded_event_counts_for_each_rank(team):
    rows = run_of(team, "failing").sql(QUERIES[6])
    assert [(row["step"], row["loss"]) for row in rows] == [(0, 0.5), (1, 1.5), (2, 2.5)]


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_has_the_documented_columns_and_types(team, view):
    section = DOCS.split(f"### {view}\n")[1].split("###")[0]
    documented = {
        column: kind
        for kind, columns in re.findall(r"^\| ([A-Z\[\]]+) \| (.*) \|$", section, re.MULTILINE)
        for column in re.findall(r"`(\w+)`", columns)
    }
    described = run_of(team, "failing").sql(f"DESCRIBE {view}")
    assert {c["column_name"]: c["column_type"] for c in described} == documented | {
        "run": "VARCHAR"
    }


def test_shards_add_up_to_their_tables(team):
    query = """SELECT table_name, any_value(table_rows * dim) AS wanted,
        sum(sizes[1] * sizes[2]) AS held, sum(allocated_bytes) AS bytes
        FROM shards WHERE is_current AND sharding_type != 'data_parallel' GROUP BY 1"""
    rows = run_of(team, "click").sql(query)
    assert rows
    assert all(row["held"] == row["wanted"] and row["bytes"] >= 4 * row["held"] for row in rows)


def test_the_chosen_estimates_are_the_plan(team):
    run, columns = run_of(team, "click"), "DISTINCT table_name, sharding_type, compute_kernel"
    chosen = run.sql(f"SELECT {columns} FROM estimates WHERE chosen ORDER BY 1")
    assert chosen == run.sql(f"SELECT {columns} FROM shards ORDER BY 1") != []


def test_steps_cover_every_step_of_every_rank(team):
    rows = run_of(team, "pruned").sql(
        "SELECT rank, sum(step_count) n FROM steps GROUP BY 1 ORDER BY 1"
    )
    assert rows == [{"rank": 0, "n": 80}, {"rank": 1, "n": 80}]


def test_tensors_hold_what_a_watched_module_returned():
    def job():
        model = torch.nn.Sequential(torch.nn.Identity())
        distlog.watch(model, "0")
        distlog.step(0)
        model(torch.tensor([[-1.0, 0.0, 4.0, float("nan")]]))

    query = "SELECT module, shape, min, max, mean, zeros, nans FROM tensors"
    assert distlog.testing.run_ranks(job, 1).sql(query) == [
        {"module": "0", "shape": [1, 4], "min": -1, "max": 4, "mean": 1, "zeros": 1, "nans": 1}
    ]


def test_logs_hold_lines_and_exceptions(team):
    rows = run_of(team, "failing").sql("SELECT level, ranks, message FROM logs ORDER BY levelno")
    assert rows == [
        {"level": "WARNING", "ranks": [0, 1], "message": AWKWARD},
        {"level": "ERROR", "ranks": [1], "message": "ValueError: bad batch"},
    ]


def test_values_are_plain_python_and_times_are_utc(team):
    [row] = run_of(team, "failing").sql(
        "SELECT now() AS now, time, data, 1.5 AS x, 2 AS x FROM events WHERE kind = 'train' LIMIT 1"
    )
    for moment in (row.pop("now"), row.pop("time")):
        assert abs(moment - datetime.datetime.now(datetime.timezone.utc)).total_seconds() < 1800
    assert row in [{"data": {"loss": loss}, "x": 1.5, "x_1": 2} for loss in (0, 1)]


def test_recorded_text_stays_text_in_every_format(team):
    run, query = run_of(team, "failing").path, "SELECT message, ranks FROM logs WHERE levelno = 30"
    assert cli_json("sql", run, query) == [{"message": AWKWARD, "ranks": [0, 1]}]
    printed = cli("sql", run, query, "--csv")
    assert list(csv.reader(io.StringIO(printed))) == [["message", "ranks"], [AWKWARD, "[0, 1]"]]
    assert "DROP VIEW" in cli("sql", run, query) and "\x1b" not in cli("sql", run, query)


def test_json_holds_any_value(team):
    query = "SELECT 'nan'::DOUBLE a, INTERVAL 1 DAY b, '\\xff'::BLOB c, MAP {1: 2} d, NULL e"
    [row] = cli_json("sql", team, query)
    assert (row["a"], row["d"], row["e"]) == ("NaN", {"1": 2}, None)
    assert cli_json("sql", team, "FROM logs WHERE false") == []


def test_a_long_table_says_what_it_left_out(team):
    assert "first 1,000 rows" in cli("sql", team, "FROM range(5000)")
    assert len(cli("sql", team, "FROM range(5000)", "--csv").splitlines()) == 5001


def test_a_row_too_wide_for_a_table_is_listed(team):
    printed = cli("sql", run_of(team, "failing").path, "FROM runs")
    assert re.search(r"^status +failed$", printed, re.MULTILINE)


def test_damaged_runs_are_named_and_skipped(team):
    good = run_of(team, "failing")
    events = len(good.events())
    for name in ("good", "torn", "newer"):
        shutil.copytree(good.path, Path("runs", name))
    shutil.rmtree("runs/torn/spools")
    content = Path("runs/torn/events.parquet").read_bytes()
    Path("runs/torn/events.parquet").write_bytes(content[:4] + bytes(400) + content[404:])
    Path("runs/newer/manifest.json").write_text('{"format": 99}')
    query = "SELECT run, count(time) AS n FROM events GROUP BY 1"
    result = CliRunner().invoke(commands, ["sql", "--all", query, "--json"])
    assert json.loads(result.stdout) == [{"run": "good", "n": events}]
    assert sorted(re.findall(r"skipped (\w+)", result.stderr)) == ["newer", "torn"]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("SELEC 1", "syntax error"),
        ("FROM log", "The views are runs, workers, events"),
        ("SELECT mesage FROM logs", "message"),
        ("SELECT message::INTEGER FROM logs", "convert"),
        (" ; ", "empty"),
    ],
)
def test_a_bad_query_gets_one_line(team, query, cause):
    with pytest.raises(RunError, match=cause) as caught:
        cli("sql", run_of(team, "failing").path, query)
    assert "\n" not in str(caught.value)


def test_a_run_with_no_query_is_told_what_is_missing(team):
    path = run_of(team, "failing").path
    spaced = shutil.copytree(path, Path("runs", "my run"))
    shutil.copytree(path, Path("runs", path.name))
    files = (path, spaced / "manifest.json", "runs/mistyped", "file:///runs")
    for given in [[], ["--all"], *([run] for run in ("failing", "my run", path.name, *files))]:
        with pytest.raises(click.UsageError, match=r"query is missing.* 'FROM runs'$"):
            cli("sql", *given)
    assert "findings" in cli("sql", "describe")


def test_the_help_names_every_documented_view():
    assert set(re.findall(r"^### (\w+)", DOCS, re.MULTILINE)) <= set(
        re.findall(r"\w+", cli("sql", "--help"))
    )


@pytest.mark.parametrize(
    "query",
    [
        "FROM '{url}/a.csv'",
        "INSTALL httpfs FROM '{url}'",
        "SET enable_external_access = true; INSTALL httpfs FROM '{url}'",
    ],
)
def test_a_query_cannot_reach_the_network(team, query):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            requests.append(self.client_address)

    with serving(Handler) as url, pytest.raises(RunError, match=r"no network|locked"):
        distlog.load(team).sql(query.format(url=url))
    assert not requests


def test_a_query_can_join_a_local_file(team):
    Path("owners.csv").write_text("name,owner\nclick,ads\n")
    query = "SELECT owner, world_size FROM runs JOIN 'owners.csv' USING (name)"
    assert cli_json("sql", "--all", team, query) == [{"owner": "ads", "world_size": 2}]

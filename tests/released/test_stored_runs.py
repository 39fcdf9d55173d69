"""A run of each released format opens whole.

format-1 is tests/jobs/pruned_model.py on two ranks under torchrun, inside a span and with `head`
watched. After it both ranks record an event and print a line, and then rank 1 raises.

format-2 is 12 steps of examples/dlrm.py on two ranks under torchrun, with the ids of `cat_20`
profiled. Its planner's event is in a shared file.

format-3 is 3,000 steps of a small DDP model on two ranks under torchrun, with a budget of 150 KB.
Each step prints a line and records three metrics, so lines have gone
and outlines stand in for some detail.
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from launching import cli, cli_json, messages

import distlog
from distlog.store import layout

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=["as stored", "merged again"])
def copy_of(request):
    def copy(number):
        path = Path(shutil.copytree(STORED / f"format-{number}", "copy"))
        if request.param == "merged again":
            (path / "events.parquet").unlink()
        return path

    return copy


def data_of(line, path):
    if digest := line["data"].get("<shared>"):
        return json.loads(gzip.decompress(next(path.rglob(f"{digest}.json.gz")).read_bytes()))
    return line["data"]


def test_there_is_a_run_of_every_format():
    formats = [json.loads(file.read_text())["format"] for file in STORED.glob("*/manifest.json")]
    assert sorted(formats) == list(range(1, layout.FORMAT + 1))


@pytest.mark.parametrize("number", range(1, layout.FORMAT + 1))
def test_every_line_of_the_spools_is_there(copy_of, number):
    path = copy_of(number)
    lines = [json.loads(line) for file in path.rglob("*.jsonl") for line in file.open()]
    events = distlog.load(path).events()
    written = [(line["kind"], line.get("step"), data_of(line, path)) for line in lines]
    read = [(e.kind, e.step, e.data) for e in events for _ in e.ranks or [None]]
    outlined = {data["of_kind"] for kind, _, data in written if kind == "job.outline"}
    written = [event for event in written if event[0] not in {"job.outline", *outlined}]
    read = [event for event in read if event[0] not in outlined]
    assert sorted(map(json.dumps, read)) == sorted(map(json.dumps, written))


def test_format_3_has_whole_series_although_it_outgrew_its_budget(copy_of):
    path = copy_of(3)
    counts = "SELECT name, rank, sum(count)::INT AS n FROM metrics WHERE name != 'lr' GROUP BY ALL"
    assert [row["n"] for row in cli_json("sql", path, counts)] == [3000] * 8
    assert [rank["steps"] for rank in cli_json("perf", path)["ranks"]] == [3000, 3000]
    assert messages(distlog.load(path), rank=1)[-1] == "step 2999"
    assert "coarser" in cli("doctor", path)


def test_format_2_still_explains_itself(copy_of):
    path = copy_of(2)
    assert distlog.load(path).findings[0].code == "pooling_mismatch"
    assert "column_wise" in cli("plan", path, "--why", "cat_20")
    series = cli_json("metrics", path, "--name", "loss")["series"]
    assert [len(one["points"]) for one in series] == [12, 12]
    assert [rank["steps"] for rank in cli_json("perf", path)["ranks"]] == [12, 12]
    assert cli_json("collectives", path)["groups"][0]["ranks"] == [0, 1]
    assert cli_json("ids", path)["tables"] and cli_json("show", path)["complete"]


def test_format_1_still_explains_itself(copy_of):
    path = copy_of(1)
    run = distlog.load(path)
    cause = run.findings[0]
    assert (cause.code, cause.ranks, cause.step) == ("crash", [1], 80)
    assert "the last checkpoint is corrupt" in cause.summary
    assert {t.name: t.evicted_rows for t in run.evictions} == {"t_user_id": 301, "t_item_id": 625}
    assert [(e.ranks, e.data) for e in run.events("eval")] == [
        ([0, 1], {"auc": 0.81, "loss": "NaN"})
    ]
    assert "done on rank 1" in messages(run, rank=1)
    assert run.tensors("head", rank=0, step=0)[0].load().shape == (128, 1)
    assert {t["name"] for t in cli_json("plan", path)["tables"]} >= {"t_user_id", "t_item_id"}
    assert cli_json("show", path)["complete"]
    assert "t_item_id" in Path(cli("report", path).strip()).read_text()

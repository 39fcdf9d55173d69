"""A run of each released format opens whole.

format-1 is tests/jobs/pruned_model.py on two ranks under torchrun, inside a span and with `head`
watched. After it both ranks record an event and print a line, and then rank 1 raises.
"""

import json
import shutil
from pathlib import Path

import pytest
from launching import cli, cli_json, messages

import distlog
from distlog.store import layout

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=["as stored", "merged again"])
def path(request):
    copy = Path(shutil.copytree(STORED / "format-1", "copy"))
    if request.param == "merged again":
        (copy / "events.parquet").unlink()
    return copy


def test_there_is_a_run_of_every_format():
    formats = [json.loads(file.read_text())["format"] for file in STORED.glob("*/manifest.json")]
    assert sorted(formats) == list(range(1, layout.FORMAT + 1))


def test_every_line_of_the_spools_is_there(path):
    lines = [json.loads(line) for file in path.rglob("*.jsonl") for line in file.open()]
    events = distlog.load(path).events()
    written = [(line["kind"], line.get("step"), line["data"]) for line in lines]
    read = [(e.kind, e.step, e.data) for e in events for _ in e.ranks or [None]]
    assert sorted(map(json.dumps, read)) == sorted(map(json.dumps, written))


def test_it_still_explains_itself(path):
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

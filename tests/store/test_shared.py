"""A plan that all ranks record lies once in a folder, and is read whole wherever the run goes."""

import gzip
import json
import shutil
from pathlib import Path

import made_up
import msgspec
import pytest
from launching import cli, told
from made_up import MadeUp

import distlog
from distlog.store import layout, shared
from distlog.store.mirror import Mirror
from distlog.store.remote import Remote
from distlog.store.spool import Spool
from distlog.store.upload import Upload
from distlog.transport import wire
from distlog.transport.collector import Collector
from distlog.transport.outbox import Outbox

PLAN = made_up.applied(**{f"table_{number}": number % 2 for number in range(200)})
AS_JSON = json.loads(msgspec.json.encode(PLAN))


def plans(path):
    return [(event.ranks, event.data) for event in distlog.load(path).events(PLAN.kind)]


@pytest.fixture
def made():
    return MadeUp(8).add(PLAN).ends()


def test_eight_ranks_take_less_room_than_one_plan(made):
    [file] = made.folder.glob("*.json.gz")
    assert json.loads(gzip.decompress(file.read_bytes())) == AS_JSON
    assert sum(path.stat().st_size for path in made.folder.iterdir()) < len(json.dumps(AS_JSON)) / 4
    assert plans(made.path) == [(list(range(8)), AS_JSON)]


def test_a_small_plan_stays_in_its_line():
    made = MadeUp().add(made_up.applied(user=0))
    assert not list(made.folder.glob("*.gz"))
    assert [t.name for t in made.load().plans[0].tables] == ["user"]


def test_a_rank_with_another_plan_is_still_named():
    other = made_up.applied(**{f"table_{n}": n % 2 if n != 7 else 0 for n in range(200)})
    made = MadeUp(3).add(PLAN, ranks=[0, 1]).add(other, ranks=[2])
    assert made.alarms() == [("plan_mismatch", [2])]


def test_a_damaged_copy_gives_way_to_a_whole_one(made):
    [file] = made.folder.glob("*.json.gz")
    (last := made.folder.with_name("ffffffff")).mkdir()
    shutil.copy(file, last)
    file.write_bytes(file.read_bytes()[:500])
    assert plans(made.path) == [(list(range(8)), AS_JSON)]


def test_a_missing_file_is_a_stated_gap_until_it_arrives(made):
    [file] = made.folder.glob("*.json.gz")
    kept = file.rename("aside")
    [finding] = distlog.load(made.path).findings
    assert finding.code == "incomplete" and PLAN.kind in told(finding)
    kept.rename(file)
    assert distlog.load(made.path).findings == []


def test_where_the_file_cannot_be_written_the_line_stays_whole(monkeypatch):
    def refuse(path, content):
        raise PermissionError(path)

    monkeypatch.setattr(shared, "replace_file", refuse)
    assert plans(MadeUp().add(PLAN).ends().path) == [([0, 1], AS_JSON)]


@pytest.mark.parametrize("has_peer", [False, True])
def test_a_rank_that_moves_to_another_run_takes_it_along(has_peer):
    before, after = (Path(name, layout.SPOOLS, "0000000a") for name in ("before", "after"))
    spools = [Spool(before, layout.Writer.new(0, rank), 1 << 30) for rank in range(1 + has_peer)]
    for spool in spools:
        spool.emit(PLAN)
    spools[0].move(after, spools[0].writer)
    assert plans("after") == [([0], AS_JSON)]
    if has_peer:
        assert plans("before") == [([1], AS_JSON)]
    else:
        assert not list(before.iterdir())


def by_shipping(made):
    outbox, collector = Outbox(made.folder), Collector(Path("far"), 1 << 30, 8)
    while chunks := outbox.take(outbox.waiting(), room=1000):
        batch = wire.decode_batch(wire.encode(wire.ChunkBatch("far", made.folder.name, "", chunks)))
        outbox.confirm(collector.accept(batch))
    return "far"


def by_copying(made):
    Mirror(made.path, Path("far")).copy_spools(made.folder.name)
    return "far"


def by_uploading(made):
    url = Path("bucket").absolute().as_uri()
    Upload(Remote(url), made.path, made.folder.name).send_own()
    return f"{url}/{made.path.name}"


def by_uploading_for_another_node(made):
    url = Path("bucket").absolute().as_uri()
    Upload(Remote(url), made.path, "0000000a").send_collected()
    return f"{url}/{made.path.name}"


def by_merging(made):
    shutil.copytree(made.path, "far", ignore=shutil.ignore_patterns("*.gz"))
    cli("merge", "far", made.path)
    return "far"


@pytest.mark.parametrize(
    "carry", [by_shipping, by_copying, by_uploading, by_uploading_for_another_node, by_merging]
)
def test_it_goes_wherever_the_spools_go(made, carry):
    assert plans(carry(made)) == [(list(range(8)), AS_JSON)]


def test_it_is_shipped_before_the_lines_that_name_it(made):
    assert Outbox(made.folder).waiting()[0].name.endswith(".json.gz")

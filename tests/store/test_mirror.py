"""A copy of a growing run."""

import shutil
from pathlib import Path

from distlog.events.job import End
from distlog.store import layout
from distlog.store.mirror import Mirror
from distlog.store.spool import Spool

FOLDER = "0123abcd"


def contents(run):
    return {path.name: path.read_bytes() for path in Path(run).rglob("*.jsonl")}


def test_the_copy_follows_growth_and_trimming_and_outlives_a_deleted_run():
    spool = Spool(Path("run/spools", FOLDER), layout.Writer.new(0, 0), 100_000)
    spool.emit(End())
    mirrors = [Mirror(Path("run"), Path("copy")) for _ in range(2)]
    for round in range(40):
        for _ in range(50):
            spool.write("n", {"text": "x" * 100}, None, True)
        mirrors[round % 3 == 0].copy_spools(FOLDER)
    for mirror in mirrors:
        mirror.copy_spools(FOLDER)
        mirror.remove_outdated()
    kept = contents("run")
    assert contents("copy") == kept and sum(map(len, kept.values())) < 120_000
    shutil.rmtree("run")
    mirrors[0].remove_outdated()
    assert contents("copy") == kept


def test_a_process_that_learns_its_rank_leaves_no_copy_under_the_old_one():
    spool = Spool(Path("run/spools", FOLDER), layout.Writer.new(0, 0), 100_000)
    mirror = Mirror(Path("run"), Path("copy"))
    for rank in (0, 1):
        spool.move(spool.folder, spool.writer._replace(rank=rank))
        spool.emit(End())
        mirror.copy_spools(FOLDER)
        mirror.remove_outdated()
    assert contents("copy") == contents("run")

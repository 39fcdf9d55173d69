"""distlog leaves a disk to the job, and a directory of runs to its owner. Disks are real tmpfs."""

import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
import torch
from launching import messages, python, script, torchrun

import distlog
from distlog.store import layout
from distlog.store.mirror import Mirror
from distlog.store.remote import Remote
from distlog.store.spool import Spool
from distlog.testing import run_ranks

MB = 1_000_000


@pytest.fixture
def disk(tmp_path, monkeypatch):
    (path := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={20 * MB}", "disk", path]).returncode:
        pytest.skip("mounting a small disk takes root")
    monkeypatch.setenv("DISTLOG_DIR", str(path / "runs"))
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def used_bytes(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))


def leave_free(disk, free_bytes):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - free_bytes))


@pytest.mark.slow
def test_a_whole_run_takes_at_most_a_tenth_of_a_small_disk(disk):
    source = """
        import os, sys, torch
        for step in range(60_000):
            print(f"step {step} {os.urandom(24).hex()}")
        torch.save({"weight": torch.zeros(1 << 20)}, f"{sys.argv[1]}/model-{os.environ['RANK']}.pt")
    """
    torchrun(script(source), disk).wait()
    run = distlog.load()
    assert used_bytes(disk / "runs") < 2 * MB
    assert messages(run, rank=1)[-1].startswith("step 59999 ")


def test_a_run_gives_way_when_the_job_fills_the_disk(disk):
    def job():
        print("first")
        leave_free(disk, int(4.5 * MB))
        for step in range(30_000):
            distlog.event("flood", step=step)
        torch.save(torch.zeros(MB), disk / "model.pt")

    run_ranks(job, 1)
    assert torch.load(disk / "model.pt").shape == (MB,)


def test_the_last_of_a_disk_is_left_alone(disk):
    leave_free(disk, MB // 2)
    source = "import distlog\ndistlog.init()\nfor step in range(5000): distlog.event('flood')"
    job = python(script(source)).wait()
    assert used_bytes(disk / "runs") < MB // 20
    assert job.stderr.count("nearly full") == 1


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_a_directory_of_runs_that_distlog_makes_is_its_owners_alone():
    run = run_ranks(lambda: print("private"), 1).path
    Mirror(run, Path("copies", run.name)).copy_spools(layout.folders(run)[0].name)
    Remote(os.path.abspath("uploads")).write(f"{run.name}/{layout.MANIFEST}", b"{}")
    assert [mode(path) for path in (run.parent, "copies", "uploads")] == [0o700] * 3


@pytest.mark.skipif(os.getuid() != 0, reason="becoming another user takes root")
def test_each_member_of_a_team_can_record_in_a_directory_that_the_team_made(disk):
    (runs := disk / "runs").mkdir()
    os.chown(runs, 0, 4000)
    runs.chmod(0o2775)
    for user in (4001, 4002):
        if not (child := os.fork()):
            try:
                os.chdir(runs)
                os.setgroups([4000])
                os.setuid(user)
                identity = layout.Identity.new(str(user))
                layout.create_run(Path(identity.id), identity)
                spool = Spool(Path(identity.id, "spools/0123abcd"), layout.Writer.new(0, 0), MB)
                spool.write("mine", {"user": user}, None, True)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    found = [distlog.load(path).events("mine")[0].data["user"] for path in runs.iterdir()]
    assert sorted(found) == [4001, 4002] and mode(runs) == 0o2775

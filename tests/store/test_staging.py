"""A run directory on a disk that is not local: here a real FUSE mount, which can be frozen."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from agents import COUNTING, halfway, has_arrived, is_alive, lines, verdict
from launching import (
    PATIENT,
    alarms,
    cli,
    cli_json,
    free_port,
    has_ended,
    messages,
    python,
    script,
    torchrun,
    two_nodes,
    until,
)

import distlog
from distlog import settings
from distlog.events.job import End
from distlog.runtime import identity
from distlog.store import disks, layout, staging
from distlog.store.spool import Spool

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_job_outlives_its_test")]

FOLDER, FIRST_RUN = "0000000a", "20250101-000000-first-abcd"


class Mount:
    """`path` shows the folder `disk`, where a test can look while the mount is frozen."""

    def __init__(self, top):
        self.path, self.disk = top / "mount", top / "disk"
        for folder in (self.path, self.disk):
            folder.mkdir()
        self._server = subprocess.Popen(["bindfs", "-f", self.disk, self.path])
        until(lambda: self.path.is_mount() or self._server.poll() is not None)

    def freeze(self):
        self._server.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._server.send_signal(signal.SIGCONT)

    def close(self):
        self.thaw()
        self._server.terminate()
        self._server.wait()


@pytest.fixture
def mount(tmp_path, monkeypatch):
    if not (shutil.which("bindfs") and os.access("/dev/fuse", os.R_OK | os.W_OK)):
        pytest.skip("needs bindfs and /dev/fuse")
    made = Mount(tmp_path)
    if not made.path.is_mount():
        pytest.skip("this machine allows no FUSE mount")
    (tmp_path / "local").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "local"))
    monkeypatch.setenv("DISTLOG_DIR", str(made.path / "runs"))
    yield made
    made.close()


def staged():
    return list(Path("local").glob("distlog-staging-*"))


def started(launcher, **variables):
    if launcher == "torchrun":
        return [torchrun(COUNTING, **variables)]
    joining = "import runpy, sys, torch.distributed as d\nd.init_process_group('gloo')\n"
    job = script(f"{joining}d.barrier()\nrunpy.run_path({str(COUNTING)!r}, run_name='__main__')")
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    return [python(job, RANK=rank, **variables) for rank in range(2)]


def test_a_link_into_a_frozen_mount_is_told_from_a_local_disk_without_waiting(mount):
    Path("link").symlink_to("mount/runs")
    mount.freeze()
    assert disks.is_local(mount.disk / "not yet made")
    assert not disks.is_local("link/deeper") and not disks.can_map(mount.path)


@pytest.mark.parametrize("launcher", ["torchrun", "none"])
def test_a_job_runs_and_exits_while_the_disk_is_frozen_and_its_record_follows(mount, launcher):
    jobs = started(launcher, DISTLOG_EXIT_SECONDS=3)
    halfway()
    until(lambda: all(has_arrived(mount.disk, f"line 99 of rank {rank}") for rank in (0, 1)))
    for process in psutil.Process().children(recursive=True):
        assert str(mount.path) not in Path(f"/proc/{process.pid}/maps").read_text()
    mount.freeze()
    Path("go").touch()
    for job in jobs:
        assert "not all of the run has reached" in verdict(job.wait(timeout=60))
    mount.thaw()
    until(lambda: not staged())
    run = distlog.load(mount.disk / "runs")
    assert [messages(run, rank=rank) for rank in (0, 1)] == [lines(0), lines(1)]
    assert run.findings == [] and len(os.listdir(mount.disk / "runs")) == 1


@pytest.mark.parametrize("launcher", ["torchrun", "none"])
def test_a_healthy_job_leaves_its_run_there_and_nothing_behind(mount, launcher):
    Path("go").touch()
    jobs = [job.wait() for job in started(launcher, DISTLOG_EXPORT="perfetto", **PATIENT)]
    [run] = (mount.disk / "runs").iterdir()
    assert f"of 2 ranks are in mount/runs/{run.name}" in verdict(jobs[0])
    assert "staging" not in verdict(jobs[0]) and "warning" not in verdict(jobs[0])
    assert (run / "exports/trace.json").exists() and "line 199" in (run / "job.log").read_text()
    assert not staged() and not list(run.rglob("staging.json"))


def test_two_nodes_that_share_the_disk_write_each_line_once(mount):
    Path("go").touch()
    for job in two_nodes(COUNTING):
        job.wait()
    run = distlog.load(mount.disk / "runs")
    assert [messages(run, rank=rank) for rank in (0, 1)] == [lines(0), lines(1)]
    assert run.findings == [] and not staged()


def test_after_sigkill_the_gap_is_named_elsewhere_and_filled_on_the_node(mount):
    source = """
        import os, pathlib, time
        print("early")
        while not os.path.exists("go"):
            time.sleep(0.02)
        print("late")
        pathlib.Path("printed").touch()
        time.sleep(60)
    """
    job = torchrun(script(source), ranks=1)
    until(lambda: has_arrived(mount.disk, '"early"'))
    assert cli_json("show")["status"] == "running"
    mount.freeze()
    Path("go").touch()
    until(Path("printed").exists)
    family = psutil.Process(job.process.pid).children(recursive=True)
    job.kill()
    mount.thaw()
    until(lambda: not any(map(is_alive, family)))
    shutil.copytree(mount.disk / "runs", "elsewhere")
    for record in Path("elsewhere").rglob("*.progress"):
        record.unlink()  # with its last snapshot so fresh, the job would seem to be running
    assert messages(distlog.load("elsewhere")) == ["early"]
    assert "had not yet copied" in alarms(distlog.load("elsewhere"))[-1].summary
    assert messages(distlog.load()) == ["early", "late"]
    assert not staged() and "had not yet copied" not in cli("doctor", code=1)


def test_a_run_of_which_nothing_was_copied_is_found_on_its_node(mount):
    mount.freeze()
    source = "import time\nprint('all of it')\nopen('printed', 'w').close()\ntime.sleep(60)"
    job = torchrun(script(source), ranks=1)
    until(Path("printed").exists)
    job.kill()
    mount.thaw()
    assert messages(distlog.load()) == ["all of it"]


def test_gather_and_spawn_give_the_run_in_its_own_directory(mount):
    source = """
        import distlog, torch.distributed as dist, torch.multiprocessing as mp
        def main(rank):
            store = dist.FileStore("store", 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            distlog.event("hello")
            if run := distlog.gather():
                print(run.path.parent, run.events("hello")[0].ranks)
        mp.start_processes(main, nprocs=2, start_method="fork")
    """
    job = python(script(source), **PATIENT).wait()
    assert job.stdout.splitlines()[-1] == f"{mount.path}/runs [0, 1]"
    assert cli_json("show", mount.disk / "runs")["exit_codes"] == {"0": 0, "1": 0} and not staged()


def test_a_copier_that_was_suspended_takes_nothing_from_a_living_job(mount):
    job = torchrun(COUNTING, DISTLOG_EXIT_SECONDS=1)
    halfway()
    children = psutil.Process(job.process.pid).children()
    [copier] = [child for child in children if "copier" in " ".join(child.cmdline())]
    until(lambda: has_arrived(mount.disk, "line 99 of rank 1"))
    copier.suspend()
    time.sleep(2.5)
    copier.resume()
    time.sleep(1)
    assert staged() and not has_ended(copier.pid)
    Path("go").touch()
    assert "deleted" not in verdict(job.wait())


def test_an_exit_handler_that_runs_after_ours_is_recorded(mount):
    source = (
        "import atexit, distlog\natexit.register(print, 'late')\ndistlog.init()\nprint('early')"
    )
    python(script(source), DISTLOG=None, **PATIENT).wait()
    assert messages(distlog.load()) == ["early", "late"] and not staged()


def test_a_tiny_local_disk_is_not_used(mount, monkeypatch):
    for free, is_used in ((1 << 30, True), (64 << 20, False)):
        monkeypatch.setattr(
            shutil, "disk_usage", lambda path, free=free: SimpleNamespace(free=free)
        )
        place = identity.locate(settings.read()[0])
        assert bool(place.staging) == is_used


def test_a_note_that_is_not_text_is_passed_over(tmp_path):
    (tmp_path / "staging.json").write_bytes(b'{"host": "\xff"}')
    assert staging.notes_in([tmp_path]) == []


@pytest.fixture
def spool(tmp_path):
    """A living rank's, in the staging directory `local`, whose runs belong in `home`."""
    lock = staging.claim(str(tmp_path / "local"), str(tmp_path / "home"), FOLDER)
    layout.create_run(run := Path("local", FIRST_RUN), layout.Identity.new("first"))
    made = Spool(run / layout.SPOOLS / FOLDER, layout.Writer.new(0, 0), 1 << 20)
    made.emit(End())
    yield made
    lock.close()


def test_a_rank_that_moves_to_the_agreed_run_leaves_no_copy_of_its_first(spool):
    copy, before, agreed = staging.copy_of("local"), spool.folder, "20250101-000000-agreed-abcd"
    copy.update()
    spool.move(Path("local", agreed, layout.SPOOLS, FOLDER), spool.writer)
    before.rmdir()
    layout.remove_if_empty(layout.run_of(before))
    copy.finish()
    assert os.listdir("home") == [agreed]


def test_a_reader_of_a_living_job_writes_no_note_that_might_outlast_the_copier(spool):
    before = set(Path("local").rglob("*"))
    staging._recover(staging.notes_in([Path("local")])[0])
    assert has_arrived("home", End.kind) and Path("home", FIRST_RUN, layout.MANIFEST).exists()
    assert set(Path("local").rglob("*")) == before and not list(Path("home").rglob("staging.json"))

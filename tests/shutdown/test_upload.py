"""DISTLOG_UPLOAD, and reading runs from a URL."""

import os
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest
from launching import (
    PATIENT,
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
from servers import ftp

import distlog
from distlog import settings
from distlog.events.job import Log
from distlog.events.urls import explain, public
from distlog.runtime.identity import locate
from distlog.shutdown import uploader
from distlog.store import layout
from distlog.store.layout import Identity, RunError, Writer
from distlog.store.remote import Remote
from distlog.store.spool import Spool
from distlog.store.upload import Upload

pytestmark = pytest.mark.slow

PASSWORD = "hunter22"
WAITING = """
    import os, time, distlog
    distlog.init()
    print("hello from", os.environ.get("RANK"), flush=True)
    while not os.path.exists("go"):
        time.sleep(0.05)
    print("goodbye")
"""


@pytest.fixture
def bucket(tmp_path):
    return f"file://{tmp_path}/bucket"


def lines_at(url):
    try:
        return sorted(messages(distlog.load(url)))
    except RunError:
        return []


def contents(run):
    files = (path for path in Path(run).rglob("*") if path.is_file())
    return {path.relative_to(run): path.read_bytes() for path in files}


def test_a_failed_job_goes_up_whole_and_its_password_nowhere(tmp_path):
    with ftp(tmp_path / "server", PASSWORD) as url:
        source = script("import os; print(os.environ['DISTLOG_UPLOAD']); 1 / 0")
        job = torchrun(source, ranks=1, DISTLOG_UPLOAD=url, DISTLOG_EXPORT="perfetto")
        job.wait(code=1)
        [local] = Path("runs").iterdir()
        kept = {path: content for path, content in contents(local).items() if content}
        assert contents(tmp_path / "server" / "runs" / local.name) == kept
        assert Path("exports/trace.json") in kept
        assert not any(PASSWORD.encode() in content for content in kept.values())
        assert f"uploaded to {url.replace(f':{PASSWORD}', '')}/{local.name}\n" in job.stderr
        assert PASSWORD not in job.stderr
        shutil.rmtree("runs")
        assert cli_json("doctor", f"{url}/{local.name}", code=1)["findings"][0]["code"] == "crash"
        with pytest.raises(RunError, match=r"cannot read ftp://trainer@.*530") as caught:
            distlog.load(url.replace(PASSWORD, "wrong-one"))
        assert "wrong-one" not in str(caught.value)


def test_nodes_that_vanish_leave_what_each_had_uploaded(bucket):
    own = [{"DISTLOG_DIR": f"pod{node}", "DISTLOG_UPLOAD": bucket} for node in range(2)]
    jobs = two_nodes(script(WAITING), variables=own)
    try:
        until(lambda: lines_at(bucket) == ["hello from 0", "hello from 1"])
    finally:
        for job in jobs:
            job.kill()
    shutil.rmtree("cache")
    assert lines_at(bucket) == ["hello from 0", "hello from 1"]
    assert cli_json("show", bucket)["complete"] is False


def test_a_job_that_the_scheduler_stops_goes_up_merged(bucket):
    job = torchrun(script(WAITING), ranks=1, DISTLOG_UPLOAD=bucket)
    try:
        until(lambda: lines_at(bucket))
        job.process.send_signal(signal.SIGSTOP)  # so that all get their signal at once
        for process in psutil.Process(job.process.pid).children(recursive=True):
            process.terminate()
    finally:
        job.process.terminate()
        job.process.send_signal(signal.SIGCONT)
        job.wait(code=None)
    [copy] = Path("bucket").iterdir()
    assert "hello from 0" in (copy / "job.log").read_text()


def test_node_0_sends_what_another_node_did_not(bucket):
    Path("go").touch()
    own = [{"DISTLOG_UPLOAD": bucket, **PATIENT}, {"DISTLOG_DIR": "pod1", **PATIENT}]
    for job in two_nodes(script(WAITING), variables=own):
        job.wait()
    shown = cli_json("show", bucket)
    assert (shown["world_size"], shown["complete"]) == (2, True)


def test_ranks_with_no_agent_and_no_shared_disk_meet_in_the_copy(bucket):
    source = """
        import glob, os, time, distlog, torch.distributed as dist
        distlog.event("early")
        while len(glob.glob("bucket/*/spools/*/*.jsonl")) < 4:  # under a run of its own, for now
            time.sleep(0.05)
        open("seen" + os.environ["RANK"], "w").close()
        while len(glob.glob("seen?")) < 2:
            time.sleep(0.05)
        dist.init_process_group("gloo")
        dist.barrier()
    """
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **PATIENT}
    name = script(source)
    jobs = [
        python(name, RANK=rank, DISTLOG_DIR=f"pod{rank}", DISTLOG_UPLOAD=bucket, **shared)
        for rank in range(2)
    ]
    for job in jobs:
        job.wait()
    [run] = cli_json("runs", bucket)["runs"]
    assert run["complete"]
    assert [event.ranks for event in distlog.load(bucket).events("early")] == [[0, 1]]


def test_the_last_events_of_a_killed_process_still_go_up(bucket):
    source = "import os, distlog; distlog.init(); print('last'); os.kill(os.getpid(), 9)"
    python(script(source), DISTLOG_UPLOAD=bucket, **PATIENT).wait(code=-9)
    assert until(lambda: lines_at(bucket)) == ["last"]


def test_an_uploader_that_is_killed_is_replaced(bucket):
    source = """
        import contextlib, os, time, distlog, psutil
        distlog.init()
        def uploaders():
            found = psutil.process_iter(["cmdline", "cwd"])
            here = [process for process in found if process.info["cwd"] == os.getcwd()]
            return [p for p in here if "shutdown.uploader" in " ".join(p.info["cmdline"] or ())]
        [first] = uploaders()
        first.kill()
        with contextlib.suppress(psutil.NoSuchProcess):  # its pipes close with its last thread
            while first.status() != psutil.STATUS_ZOMBIE or first.num_threads() > 1:
                time.sleep(0.05)
        print("last")
    """
    job = python(script(source), DISTLOG_UPLOAD=bucket, **PATIENT).wait()
    assert "uploaded to" in job.stderr and lines_at(bucket) == ["last"]


def test_a_store_that_hangs_costs_only_the_upload():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"ftp://me:{PASSWORD}@127.0.0.1:{silent.getsockname()[1]}/runs"
        source = """
            import os, distlog, psutil
            distlog.init()
            for process in psutil.process_iter(["cmdline", "cwd"]):
                is_here = process.info["cwd"] == os.getcwd()
                if is_here and "shutdown.uploader" in " ".join(process.info["cmdline"]):
                    print(process.pid)
        """
        job = python(script(source), DISTLOG_UPLOAD=url, DISTLOG_EXIT_SECONDS=3).wait()
    assert "/runs did not finish" in job.stderr and PASSWORD not in job.stderr
    assert messages(distlog.load()) == [job.stdout.strip()]
    until(lambda: has_ended(int(job.stdout)))


def test_a_store_that_fails_is_reported_early_and_tried_again(bucket):
    Path("bucket").touch()
    job = python(script(WAITING), DISTLOG_UPLOAD=bucket, **PATIENT)
    try:
        until(lambda: "keep trying" in job.stderr)
        Path("bucket").unlink()
    finally:
        Path("go").touch()
    assert job.wait().stderr.count("cannot upload") == 1
    assert "goodbye" in lines_at(bucket)


@pytest.mark.parametrize(("url", "cause"), [("nope://a/b", "nope"), ("runs", "DISTLOG_DIR itself")])
def test_a_bad_url_costs_only_the_upload(url, cause):
    source = script("import distlog; distlog.init(); print('trained')")
    job = python(source, DISTLOG_UPLOAD=url, **PATIENT).wait()
    assert "cannot upload to" in job.stderr and cause in job.stderr
    assert messages(distlog.load()) == ["trained"]


class Growing:
    """One rank's spool, written and uploaded step by step."""

    def __init__(self, url, share_bytes=1 << 30):
        identity = Identity.new("growing")
        self.run, self.lines = Path("runs", identity.id).absolute(), 0
        layout.create_run(self.run, identity)
        self.spool = Spool(self.run / "spools" / "0000abcd", Writer.new(0, 0), share_bytes)
        self.spool.write("job.finish", {"phase": "setup"}, None, True, self.spool._essential)
        self.upload = Upload(Remote(url), self.run, "0000abcd")
        self.copy = Path("bucket", identity.id)

    def add(self, lines):
        for self.lines in range(self.lines + 1, self.lines + lines + 1):  # noqa: B020
            self.spool.emit(Log(level="INFO", message=f"{self.lines:01000}", source="stdout"))
        self.upload.send_own()


def test_a_large_spool_is_not_sent_again_for_a_few_new_lines(bucket):
    job = Growing(bucket)
    job.add(1000)
    [large] = job.copy.rglob("*bulk*")
    sent = os.stat(large)
    for _ in range(2):
        job.add(3)
        assert list(map(int, lines_at(bucket))) == list(range(1, job.lines + 1))
    assert os.stat(large).st_ino == sent.st_ino
    job.upload.complete_own()
    assert contents(job.copy) == contents(job.run)


def test_the_copy_keeps_to_the_budget_but_outlives_a_deleted_run(bucket):
    job = Growing(bucket, share_bytes=100_000)
    for _ in range(5):
        job.add(60)
    kept = contents(job.run)
    assert contents(job.copy) == kept and sum(map(len, kept.values())) < 110_000
    shutil.rmtree(job.run)
    job.upload.send_own()
    assert contents(job.copy) == kept


def test_a_run_that_its_rank_has_left_is_withdrawn_also_after_a_failed_round(bucket, monkeypatch):
    place = locate(settings.read({"upload": bucket})[0])
    spool, sender = Spool(place.spools, Writer.new(0, 0), 1 << 20), uploader._Uploader(place)
    spool.emit(Log(level="INFO", message="early", source="stdout"))
    sender.send(is_last=False, with_merged=False)
    with monkeypatch.context() as patch:
        patch.delattr(Upload, "send_own")
        sender.send(is_last=False, with_merged=False)
    assert sender.problem
    agreed = place.run.rename(place.run.with_name("20250101-000000-agreed-abcd"))
    sender.send(is_last=True, with_merged=False)
    assert {path.parts[0] for path in contents("bucket")} == {agreed.name}


def test_a_url_gives_the_newest_run_or_all_of_them(bucket):
    older = distlog.testing.run_ranks(lambda: print("older"), 1, dir="bucket").path
    older.rename("bucket/20200101-000000-older-abcd")
    distlog.testing.run_ranks(lambda: print("newer"), 1, dir="bucket")
    before = contents("bucket")
    assert "newer" in cli("logs", bucket)
    assert cli("sql", "--all", bucket, "SELECT message FROM logs ORDER BY 1", "--csv").split() == [
        "message",
        "newer",
        "older",
    ]
    assert contents("bucket") == before
    with pytest.raises(RunError, match="holds no distlog run"):
        distlog.load(f"{bucket}/typo")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:s3/c@ret@host:22/runs", "sftp://me@host:22/runs"),
        ("https://s3cretssssssssssssssssssss@host/runs", "https://host/runs"),
        ("az://box/runs?sv=1&sig=s3cret", "az://box/runs"),
        ("abfs://a-container-with-a-long-name@account/runs", None),
        ("ftp://host:21/runs@2", None),
    ],
)
def test_only_credentials_are_taken_out_of_a_url(url, shown):
    assert public(url) == (shown or url)
    assert "s3" not in explain(OSError(f"no {url}, or {url.partition('//')[2]}"), url)

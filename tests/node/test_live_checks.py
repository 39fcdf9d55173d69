"""Faults reach the console and DISTLOG_ALERT while the job runs, and once."""

import math
import signal

import pytest
from launching import script, torchrun, until
from made_up import MadeUp, at
from receiver import KEY, webhook

import distlog
from distlog.events import job
from distlog.events.metrics import MetricValues, Point, SeriesPart
from distlog.node import live_checks
from distlog.node.live_console import LiveConsole
from distlog.recording.place import LAUNCHER, Place
from distlog.settings import Settings
from distlog.store.layout import Identity

FOR_AN_HOUR = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    print("alerts go to", os.environ["DISTLOG_ALERT"])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(36_000):
        target = float("nan") if (step, dist.get_rank()) == (5, 1) else 1.0
        optimizer.zero_grad()
        (model(torch.randn(8, 4)) - target).pow(2).mean().backward()
        optimizer.step()
        time.sleep(0.1)
"""


def console_of(made, alert=""):
    identity = Identity(format=1, id=made.path.name, name="", created=0)
    about = {"launcher": "torchrun", "abilities": job.Abilities(), "role": LAUNCHER}
    settings = Settings(dir=".", alert=alert)
    place = Place(settings=settings, identity=identity, folder=made.folder.name, **about)
    return LiveConsole(place, None, made.by_launcher)


def add_loss(made, step, value):
    part = SeriesPart(name="loss", source="loss", serial=step, points=[Point(step, made.us, value)])
    made.add(MetricValues(series=[part]), step)


@pytest.fixture
def a_round(monkeypatch, capfd):
    """Runs one round with no pause before it, and returns what it said."""
    for name in ("_CONFIRM_SECONDS", "_NEWS_SECONDS", "_QUIET_SECONDS", "_PAUSE_FOR_A_CPU_SECOND"):
        monkeypatch.setattr(live_checks, name, 0)

    def run(console, attempt=0):
        console.checks.start_if_due(attempt)
        console.checks._round.join()
        return capfd.readouterr().err

    return run


def test_a_nan_that_lasts_is_told_once_and_one_that_passes_is_no_error(a_round):
    made = MadeUp()
    with webhook() as server:
        console = console_of(made, server.url)
        for step, value in enumerate([1.0, math.inf]):
            add_loss(made, step, value)
        assert a_round(console) == ""
        for step, value in enumerate([0.9, 0.8, math.nan], start=2):
            add_loss(made, step, value)
            assert "error" not in a_round(console)
        assert "error: non_finite: the loss became nan" in a_round(console)
        assert a_round(console) == a_round(console) == ""
        successor = console_of(made, server.url)
        a_round(successor), a_round(successor)
        until(lambda: len(server.alerts) == 2)
    sent = [(e.data["severity"], e.data["step"]) for e in made.load().events("job.alerted")]
    assert sent == [("warning", 1), ("error", 4)]


def test_the_crash_behind_a_restart_is_told_and_the_running_attempts_is_left_to_its_end(a_round):
    made = MadeUp().raises(1, "bad row")
    console = console_of(made)
    assert a_round(console) == a_round(console) == ""
    made.exits(0, -signal.SIGTERM).restart()
    assert "bad row" in a_round(console, 1) + a_round(console, 1)


def test_a_hang_is_sent_while_the_job_stands_still():
    made = MadeUp(3)
    with webhook() as server:
        console = console_of(made, server.url)
        for rank in made.ranks:
            state = at(3, waiting=rank != 1, enqueued=10 - (rank == 1))
            made.by_launcher(job.Stall(rank=rank, idle_seconds=130, responsive=True, state=state))
        [alert] = until(lambda: console.update() or server.alerts)
    assert [(found["code"], found["ranks"]) for found in alert["findings"]] == [("hang", [1])]


@pytest.mark.slow
def test_a_job_of_an_hour_reports_its_nan_early_and_its_end_without_the_nan():
    with webhook() as server:
        running = torchrun(script(FOR_AN_HOUR), DISTLOG_ALERT=server.url)
        try:
            until(lambda: server.alerts, timeout=180)
            assert "error: non_finite: the loss became nan on rank 1 at step 5" in running.stderr
            running.process.terminate()
        finally:
            running.wait(code=None)
        until(lambda: len(server.alerts) == 2)
    codes = [[found["code"] for found in alert["findings"]] for alert in server.alerts]
    assert codes == [["non_finite"], ["killed"]]
    run = distlog.load()
    assert server.alerts[0]["run"] == str(run.path.absolute())
    stored = b"".join(path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    assert b"alerts go to" in stored and KEY.encode() not in stored

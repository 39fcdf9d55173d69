"""What goes to DISTLOG_ALERT, and what a receiver can do to the sender."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from launching import free_port, until
from receiver import KEY, webhook

from distlog import settings
from distlog.analysis.findings.finding import Finding
from distlog.events import job
from distlog.recording.place import LAUNCHER, Place
from distlog.shutdown import alerts
from distlog.shutdown.deadline import Deadline
from distlog.store.layout import Identity


def found(code="non_finite", severity="error", summary="the loss became nan.", **fields):
    return Finding(code=code, severity=severity, summary=summary, **fields)


class Patient(Deadline):
    seconds_for_alert = 60


def send(target, finding=None, deadline=Patient(0, 0)):  # noqa: B008
    chosen, problems = settings.read({"alert": target})
    assert not problems
    about = {"folder": "", "launcher": "torchrun", "abilities": job.Abilities(), "role": LAUNCHER}
    place = Place(settings=chosen, identity=Identity.new("job"), **about)
    return alerts.Alert(place, [finding or found()], deadline).problems()


@pytest.mark.parametrize(
    ("code", "severity", "is_urgent"),
    [
        ("crash", "error", True),
        ("hang", "warning", True),
        ("replica_drift", "warning", True),
        ("hardware_fault", "warning", True),
        ("memory_growth", "warning", True),
        ("non_finite", "note", False),
        ("straggler", "warning", False),
        ("not_on_meta", "warning", False),
        ("incomplete", "warning", False),
    ],
)
def test_only_what_cannot_wait_until_morning_is_sent(code, severity, is_urgent):
    assert alerts.is_urgent(found(code, severity)) == is_urgent


@pytest.mark.parametrize(
    ("before", "now", "is_news"),
    [
        (found(step=3), found(step=4, ranks=[1]), False),
        (found(), found(attempt=1), True),
        (found(severity="warning"), found(), True),
        (found(), found(severity="warning"), False),
        (found("hang", "warning", step=3), found("hang", step=3), False),
        (found("hang", "warning", step=3), found("hang", "warning", step=90), True),
        (found("crash", "warning"), found("crash"), False),
    ],
)
def test_a_fault_is_sent_again_only_if_it_is_another_or_worse(before, now, is_news):
    assert alerts.is_news(now, [alerts.as_event(before)]) == is_news


def test_a_webhook_gets_one_paragraph_in_which_the_jobs_text_is_no_markup():
    summary = "rank 1 raised <!channel> @here\n<http://a|b> & \x1b[2J" + "x" * 9000
    with webhook() as server:
        assert send(server.url.replace("//", "//me:p%40ss@"), found("crash", summary=summary)) == []
    [alert] = server.alerts
    assert alert["text"].startswith("distlog: error: crash: rank 1 raised &lt;!channel&gt;")
    assert not any(mark in alert["text"] for mark in ("<", "@here", "\n", "\x1b"))
    assert len(alert["text"]) < 2000 and alert["text"].endswith(alert["run"])
    assert alert["findings"][0]["summary"] == summary
    assert server.headers["Content-Type"] == "application/json"
    assert server.headers["Authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize("status", [302, 403])
def test_a_refusal_is_reported_without_the_url(status):
    with webhook(status) as server:
        [problem] = send(server.url)
    assert f"answered {status}" in problem and KEY not in problem and len(server.alerts) == 1


def test_a_receiver_that_is_down_is_reported_without_the_url():
    [problem] = send(f"http://127.0.0.1:{free_port()}/{KEY}")
    assert "Connection refused" in problem and KEY not in problem


def test_a_busy_receiver_is_tried_again_while_the_job_runs():
    with webhook(429) as server:
        [problem] = send(server.url, deadline=None)
        until(lambda: len(server.alerts) == 2)
    assert "answered 429, so distlog tries again" in problem


def test_the_exit_does_not_wait_for_a_silent_receiver_and_the_alert_still_arrives():
    with webhook(None) as server:
        [problem] = send(server.url, deadline=Deadline.from_now(0))
        until(lambda: server.alerts)
    assert "has not answered yet" in problem


def test_a_program_gets_the_alert_on_stdin_and_no_shell_sees_it():
    program = Path("on alert.py")
    program.write_text(f"#!{sys.executable}\nimport sys\nopen('got', 'w').write(sys.stdin.read())")
    program.chmod(0o755)
    assert send(str(program), found(summary="$(touch pwned)")) == []
    assert json.loads(Path("got").read_text())["findings"][0]["summary"] == "$(touch pwned)"
    assert not Path("pwned").exists()
    [problem] = send(shlex.join([sys.executable, "-c", "exit(3)"]))
    assert "exited with 3" in problem


@pytest.mark.parametrize("typed", [f"hooks.example/{KEY}", f"ftp://a/{KEY}", f"http://a/ {KEY}"])
def test_a_mistyped_receiver_is_reported_without_its_text(typed):
    chosen, [problem] = settings.read({"alert": typed})
    assert not chosen.alert and "DISTLOG_ALERT is ignored" in problem and KEY not in problem

"""The supervisor, with small helpers that answer, print, die or hang."""

import os
import time
from pathlib import Path

import psutil
import pytest

from distlog.events.job import Abilities
from distlog.recording.place import LAUNCHER, Place
from distlog.settings import Settings
from distlog.shutdown import supervisor
from distlog.shutdown.child_process import Request
from distlog.store.layout import Identity

PLACE = Place(
    settings=Settings(),
    identity=Identity.new("job"),
    folder="",
    launcher="torchrun",
    abilities=Abilities(runs_node_process=True),
    role=LAUNCHER,
)
HELPER = """
import os, time
from distlog.shutdown.child_process import Parent, Request

print("a library prints as it is imported", flush=True)

def main():
    parent = Parent(Request)
    with open("starts", "a") as starts:
        print(os.getpid(), parent.request.subject, file=starts)
    while parent.request.subject not in ("die", "hang", "finish"):
        parent.receive(1)
    if parent.request.subject == "die":
        os._exit(1)
    parent.answer("early\\n\\0")
    if parent.request.subject == "hang":
        time.sleep(600)
    parent.answer("x" * 200_000, is_result=True)
"""


@pytest.fixture
def helper(monkeypatch):
    Path("small_helper.py").write_text(HELPER)
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
    supervised = supervisor.Supervisor("small_helper")
    yield supervised
    supervised.kill()


def starts():
    return [line.split() for line in Path("starts").read_text().splitlines()]


def in_a_minute():
    return time.monotonic() + 60


def test_answers_arrive_whole_whatever_they_hold_and_whatever_the_helper_prints(helper):
    helper.send(Request(place=PLACE, subject="begin"))
    helper.send_last(Request(place=PLACE, subject="finish"))
    assert helper.early_answer(in_a_minute()) == "early\n\0"
    assert helper.result(in_a_minute()) == "x" * 200_000
    helper.keep_alive()
    assert [subject for _, subject in starts()] == ["begin"]


def test_a_helper_that_dies_is_started_again_with_the_latest_request_but_not_for_ever(
    helper, monkeypatch
):
    monkeypatch.setattr(supervisor, "_MAX_STARTS", 3)
    helper.send(Request(place=PLACE, subject="begin"))
    helper.send(Request(place=PLACE, subject="die"))
    for _ in range(5):
        assert helper.early_answer(in_a_minute()) == ""
        helper.keep_alive()
    assert [subject for _, subject in starts()] == ["begin", "die", "die"]


@pytest.mark.parametrize("may_go_on", [False, True])
def test_a_helper_that_is_late_is_killed_unless_it_may_go_on(helper, may_go_on):
    helper.send(Request(place=PLACE, subject="hang"))
    assert helper.early_answer(in_a_minute())
    process = psutil.Process(int(starts()[0][0]))
    assert helper.result(time.monotonic(), may_go_on) is None
    if may_go_on:
        process.terminate()
        assert process.wait(60) == -15
    else:
        process.wait(60)
        assert not process.is_running()

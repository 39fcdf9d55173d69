"""What rank 0's node says while the job runs."""

import threading

import pytest
from launching import until
from made_up import MadeUp, applied, at

import distlog
from distlog.events import job
from distlog.events.timing import MemoryNotice
from distlog.node import live_checks
from distlog.node.live_console import LiveConsole
from distlog.recording.place import LAUNCHER, Place
from distlog.settings import Settings
from distlog.store.layout import Identity


def console_of(made):
    identity = Identity(format=1, id=made.path.name, name="", created=0)
    about = {"folder": "", "launcher": "torchrun", "abilities": job.Abilities(), "role": LAUNCHER}
    place = Place(
        settings=Settings(dir="."), identity=identity, world_size=len(made.ranks), **about
    )
    return LiveConsole(place, None, made.by_launcher)


def test_an_elastic_job_that_has_shrunk_misses_no_rank(capfd):
    made = MadeUp(4)
    console = console_of(made)
    for rank in made.restart(2).ranks:
        state = at(3, waiting=True)
        made.by_launcher(job.Stall(rank=rank, idle_seconds=130, responsive=True, state=state))
    said = until(lambda: console.update() or capfd.readouterr().err)
    assert "all ranks wait in the same collective" in " ".join(said.replace("distlog:", "").split())


def test_a_rank_with_another_large_plan_is_named_while_the_job_runs(capfd):
    made = MadeUp(3)
    usual, odd = ({f"t{n}": int(n == moved) for n in range(200)} for moved in (None, 7))
    made.add(applied(**usual), ranks=[0, 2]).add(applied(**odd), ranks=[1])
    console = console_of(made)
    said = until(lambda: console.update() or capfd.readouterr().err)
    said = " ".join(said.replace("distlog:", "").split())
    assert "different plans for t7" in said and "held by 1] on rank 1" in said


def test_the_console_and_doctor_give_one_verdict_on_a_hang(capfd):
    made = MadeUp(3)
    console = console_of(made)
    for rank in made.ranks:
        state = at(3, waiting=rank != 1, enqueued=10 - (rank == 1))
        made.by_launcher(job.Stall(rank=rank, idle_seconds=130, responsive=True, state=state))
    said = until(lambda: console.update() or capfd.readouterr().err)
    cause = distlog.load(made.path).findings[0]
    assert (cause.code, cause.ranks) == ("hang", [1])
    assert f"warning: hang: {cause.summary}" in " ".join(said.replace("distlog:", "").split())
    for rank in made.ranks:
        made.by_launcher(job.Resumed(rank=rank, after="stall"))
    assert "moving again" in until(lambda: console.update() or capfd.readouterr().err)


@pytest.mark.parametrize("stalls_again", [False, True])
def test_the_console_goes_on_during_a_verdict_and_drops_it_if_the_job_moves(
    stalls_again, capfd, monkeypatch
):
    has_begun, may_end, examine = threading.Event(), threading.Event(), live_checks.examine

    def slowly(*arguments):
        diagnosis = examine(*arguments)
        has_begun.set()
        assert may_end.wait(30)
        return diagnosis

    monkeypatch.setattr(live_checks, "examine", slowly)
    made = MadeUp(2)
    console = console_of(made)

    def stall(step):
        state = at(step, waiting=True)
        for rank in made.ranks:
            made.by_launcher(job.Stall(rank=rank, idle_seconds=130, responsive=True, state=state))

    stall(3)
    until(lambda: console.update() or has_begun.is_set())
    verdict = console._question.findings
    for rank in made.ranks:
        made.by_launcher(job.Resumed(rank=rank, after="stall"))
    if stalls_again:
        stall(8)
    made.add(MemoryNotice(is_rising=True, text="it rises"), ranks=[0])
    assert "it rises" in until(lambda: console.update() or capfd.readouterr().err)
    may_end.set()
    verdict.result()
    if stalls_again:
        assert "at step 8" in until(lambda: console.update() or capfd.readouterr().err)
    else:
        until(lambda: console.update() or not console._question)
        assert capfd.readouterr().err == ""


def test_equal_plans_make_the_console_read_no_record(capfd, monkeypatch):
    monkeypatch.delattr(LiveConsole, "_ask")
    console_of(MadeUp(3).add(applied(users=0)).add(applied(items=1))).update()
    assert capfd.readouterr().err == ""

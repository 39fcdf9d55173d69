"""Verdicts on ranks that no agent watched, and on jobs that Slurm ended."""

import pytest
from launching import cli_json
from made_up import START_US, MadeUp, at

from distlog.events import job
from distlog.shutdown.slurm_stop import stop_in

LOST = "gloo: Connection closed by peer"
SEEN_EARLY = at(7, us=START_US)


def findings(made):
    return [(f.code, f.ranks, f.step) for f in made.load().findings]


def in_slurm(launcher="srun", **fields):
    about = {"command": [], "cwd": ".", "versions": {}, "environment": {}, "world_size": 2}
    slurm = job.SlurmJob(id="4711", nodes="gpu[1-2]", **fields)
    return MadeUp(launcher=launcher).by_launcher(job.Start(launcher=launcher, slurm=slurm, **about))


def test_a_rank_is_killed_also_where_the_kernel_does_not_name_the_signal():
    made = MadeUp(launcher="srun").exits(1, None, at(7)).raises(0, LOST, 7, "RuntimeError")
    assert findings(made) == [("killed", [1], 7)]


@pytest.mark.parametrize("code", [None, -9, -15])
def test_a_rank_that_is_killed_after_another_s_error_is_a_victim(code):
    made = MadeUp(launcher="srun").raises(1, "no label", 7).exits(0, code, at(7))
    assert findings(made) == [("crash", [1], 7)]


def test_of_two_killed_ranks_one_is_named_only_if_the_other_was_seen_to_outlive_it():
    outlived = MadeUp(launcher="srun").exits(1, -9, SEEN_EARLY).exits(0, -9, at(7))
    assert findings(outlived) == [("killed", [1], 7)]
    together = MadeUp(launcher="srun").exits(1, -9, SEEN_EARLY).exits(0, -9, SEEN_EARLY)
    assert findings(together) == [("killed", [], 7)]


def test_what_a_worker_raises_while_it_is_stopped_is_no_second_cause():
    made = MadeUp(launcher="Ray Train").raises(1, "no label", 7)
    made.exits(0, None, stopped_by_launcher=True).raises(0, "the actor died", 7, "ActorDiedError")
    assert findings(made) == [("crash", [1], 7)]


def test_a_stop_that_only_slurm_tells_of_is_a_stop_from_outside():
    made = in_slurm().exits(1, -15, at(7)).raises(0, LOST, 7, "RuntimeError")
    assert findings(made.by_launcher(job.SlurmStop())) == [("killed", [], 7)]
    assert cli_json("show", made.path)["status"] == "stopped"


@pytest.mark.parametrize(
    ("ends_in", "told", "is_limit"),
    [
        (None, job.SlurmStop(cause="time limit"), True),
        (0, None, True),
        (0, job.SlurmStop(), False),  # the limit was raised, and the job then cancelled
        (3600, None, False),
        (None, None, False),
    ],
)
def test_a_time_limit_is_named_only_where_slurm_lets_us_know(ends_in, told, is_limit):
    made = in_slurm(ends=None if ends_in is None else START_US // 10**6 + ends_in)
    made.exits(0, -15, at(7)).exits(1, -15, at(7))
    [finding] = (made.by_launcher(told) if told else made).load().findings
    assert "from outside by SIGTERM" in finding.summary
    assert ("job 4711 for its time limit" in finding.summary) == is_limit


@pytest.mark.parametrize(
    ("answer", "is_job_alive", "stop"),
    [
        ("7 RUNNING None", True, None),
        ("7 COMPLETING None", True, job.SlurmStop()),
        ("7 COMPLETING None", False, None),
        ("7 COMPLETING TimeLimit", False, job.SlurmStop(cause="time limit")),
        ("7 TIMEOUT TimeLimit", False, job.SlurmStop(cause="time limit")),
        ("7 TIMEOUT TimeLimit", True, None),
        ("8 COMPLETING TimeLimit\n7 RUNNING None", True, None),
        ("", True, None),
    ],
)
def test_slurm_s_answer(answer, is_job_alive, stop):
    assert stop_in(answer, "7", is_job_alive) == stop

"""The short way through the end of a usual step."""

import random
from unittest import mock

from made_up_times import timed

from distlog.events.timing import COLLECTING
from distlog.recording.timeline import Timeline


def spend(step, rank):
    draw = random.Random(step)
    slowed = 3 if 700 < step < 760 else 1
    spent = {"data": draw.uniform(0, 9), "forward": 20 * slowed, "communication": draw.random()}
    rare = [{"evaluation": 50}, {"compile": 5}, {"other": 300}, {"other": 4, COLLECTING: 4}]
    return spent | (draw.choice(rare) if draw.random() < 0.02 else {})


def windows():
    made = mock.Mock(us=10**15, ranks=[0])
    timed(spend, steps=1200, made=made)
    return made.spool(0).emit.call_args_list


def test_it_gives_the_same_windows_as_the_long_way():
    short_way, taken = Timeline._end_usual_step, []

    def counted(timeline):
        taken.append(short_way(timeline))
        return taken[-1]

    with mock.patch.object(Timeline, "_end_usual_step", counted):
        found = windows()
    with mock.patch.object(Timeline, "_end_usual_step", lambda timeline: False):
        assert found == windows()
    assert sum(taken) > 400

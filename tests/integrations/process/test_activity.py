"""What a look at the stack says of loops as people write them. The job itself takes the looks."""

import contextlib
import threading

import pytest
import torch

from distlog.events.timing import PARTS
from distlog.integrations.process import activity
from distlog.recording.hot.core import Core
from distlog.recording.steps import BY_MODEL, StepCounter
from distlog.recording.timeline import Timeline
from distlog.store.progress import FORWARD


def a_generator(model, look):
    for _, (x, _) in enumerate((look(), 0) for _ in range(3)):
        model(x)


def a_generator_that_a_function_reads(model, look):
    def rows():
        while True:
            yield look()

    def get_batch(source):
        return next(source)

    source = rows()
    for _ in range(3):
        model(get_batch(source))


def an_iterator_of_the_callers_caller(model, look):
    class Rows:
        def __next__(self):
            return look()

    def train_step(batch):
        return model(batch)

    for _ in range(3):
        train_step(next(Rows()))


def a_plain_function(model, look):
    for _ in range(3):
        model(look())


def a_context_manager(model, look):
    @contextlib.contextmanager
    def profiled():
        yield
        look()

    for x in range(3):
        with profiled():
            model(x)


def a_generator_that_makes_the_steps(model, look):
    def losses():
        for x in range(3):
            yield model(x)
            look()

    list(losses())


def logging_after_the_step(model, look):
    for x in range(3):
        loss = model(x)
        history = [loss, look()]
        del history


def a_teacher_whose_output_is_trained_on(model, look):
    class Teacher(torch.nn.Module):
        def forward(self):
            return look()

    for _ in range(3):
        target = Teacher()()
        model(target)


@pytest.mark.every_torch
@pytest.mark.parametrize(
    ("job", "part"),
    [
        (a_generator, "data"),
        (a_generator_that_a_function_reads, "data"),
        (an_iterator_of_the_callers_caller, "data"),
        (a_plain_function, "other"),
        (a_context_manager, "other"),
        (a_generator_that_makes_the_steps, "other"),
        (logging_after_the_step, "other"),
        (a_teacher_whose_output_is_trained_on, "compute"),
    ],
)
def test_the_part_of_a_line(job, part):
    core, told = Core(threading.get_ident(), 0), set()
    timeline = Timeline(core, lambda *event: None)
    steps = StepCounter(core, timeline)

    def model(*args, **kwargs):
        steps.begin(BY_MODEL, FORWARD)
        return steps.number

    def look():
        activity.look(timeline, 1)
        told.update(PARTS[seen.told] for seen in timeline.looks)

    job(model, look)
    assert told == {part}

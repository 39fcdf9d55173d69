"""What a look at the stack says of loops as people write them. The job itself takes the looks."""

import queue

import pytest
import torch

from distlog.events.timing import PARTS
from distlog.integrations.process import activity
from distlog.recording.steps import BY_MODEL, StepCounter
from distlog.recording.timeline import Timeline
from distlog.store.progress import FORWARD


def a_generator(model, look):
    for _, (x, _) in enumerate((look(), 0) for _ in range(3)):
        model(x)


def next_of_an_iterator(model, look):
    batches = iter(look, "end")
    while not (x := next(batches)) and model(x) < 2:
        pass


def a_function_whose_result_is_trained_on(model, look):
    for _ in range(3):
        batch = (look(), 1)
        x, y = batch
        model(
            labels=y,
            inputs=x,
        )


def a_queue_in_the_callers_caller(model, look):
    class Waiting(queue.Queue):
        def get(self):
            return look()

    def train_step(batch):
        return model(batch)

    for _ in range(3):
        batch = Waiting().get()
        train_step(batch)


def logging_after_the_step(model, look):
    for x in range(3):
        loss = model(x)
        history = [loss, look()]
        del history


def a_generator_in_a_sum(model, look):
    for x in range(3):
        model(x)
        sum(bool(look()) for _ in range(2))


def an_inner_loop(model, look):
    for x in range(3):
        model(x)
        for _ in (look() for _ in range(2)):
            pass


def a_teacher_whose_output_is_trained_on(model, look):
    class Teacher(torch.nn.Module):
        def forward(self):
            return look()

    for _ in range(3):
        target = Teacher()()
        model(target)


def a_loss_in_the_steps_own_line(model, look):
    for x in range(3):
        max(model(x), bool(look()))


@pytest.mark.every_torch
@pytest.mark.parametrize(
    ("job", "part"),
    [
        (a_generator, "data"),
        (next_of_an_iterator, "data"),
        (a_function_whose_result_is_trained_on, "data"),
        (a_queue_in_the_callers_caller, "data"),
        (logging_after_the_step, "other"),
        (a_generator_in_a_sum, "other"),
        (an_inner_loop, "other"),
        (a_teacher_whose_output_is_trained_on, "compute"),
        (a_loss_in_the_steps_own_line, "compute"),
    ],
)
def test_the_part_of_a_line(job, part):
    steps, told = StepCounter(lambda *event: None), set()
    timeline = Timeline(steps, lambda *event: None)

    def model(*args, **kwargs):
        steps.begin(BY_MODEL, FORWARD)
        return steps.number

    def look():
        activity.look(timeline, 1)
        told.update(PARTS[seen[1]] for seen in timeline.looks)

    job(model, look)
    assert told == {part}

"""The one stack sampler. It tells from a look at the stack what the rank is doing."""

import inspect
import re
from types import FrameType

from distlog.events.timing import COMMUNICATION, COMPUTE, DATA, EVALUATION, OTHER, Sampled
from distlog.integrations.process import other_threads, stacks
from distlog.recording.timeline import Timeline

_PART_BY_FILE = (
    (re.compile(r"/torch/utils/data/"), DATA),
    (re.compile(r"/torch/distributed/(distributed_c10d|_functional_collectives)"), COMMUNICATION),
    (re.compile(r"/torch/(nn|optim|autograd|amp|_dynamo|_inductor)/"), COMPUTE),
)


def look(timeline: Timeline, seconds: float, is_waiting: bool = False) -> None:
    """`seconds` is the time since the last look, and `is_waiting` means in a collective."""
    measured, frame = timeline.part, other_threads.frame_of(timeline.thread)
    if measured >= EVALUATION or not frame or not timeline.step_callers:
        return
    told = _part_at(frame, timeline) if measured == OTHER else measured
    if is_waiting and told != EVALUATION:
        told = COMMUNICATION
    timeline.add_look(Sampled(measured, told, stacks.own_line(frame) or "", 1, seconds * 1000))


def _part_at(frame: FrameType, timeline: Timeline) -> int:
    """The outermost known call that the training loop has made decides the part."""
    if not getattr(timeline.model(), "training", True):
        return EVALUATION
    part = OTHER
    while caller := frame.f_back:  # read once, since a generator that yields loses its caller
        file = frame.f_code.co_filename
        if stacks.owner_of[file] is stacks.PLUMBING:
            part = next((known for path, known in _PART_BY_FILE if path.search(file)), part)
        elif frame.f_code in timeline.step_callers:
            break
        elif _is_iterator(frame, caller):
            part = DATA
        frame = caller
    return part


def _is_iterator(frame: FrameType, caller: FrameType) -> bool:
    """A generator that contextlib runs is a context manager, and yields no batches."""
    if frame.f_code.co_flags & inspect.CO_GENERATOR:
        return caller.f_globals.get("__name__") != "contextlib"
    return frame.f_code.co_name == "__next__"

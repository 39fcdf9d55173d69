"""Tells from a look at the stack what a rank is doing, where no wrapper measures it.

A generator or a `get_batch()` cannot be wrapped. It is known by its place in the caller's code: the
loop around the step takes its items from it, or its result is given to the step.
"""

import dis
import functools
import re
from types import CodeType, FrameType
from typing import NamedTuple

from distlog.events.timing import COMMUNICATION, COMPUTE, DATA, EVALUATION, OTHER
from distlog.integrations.process import other_threads, stacks
from distlog.recording.timeline import Timeline

_PART_BY_FILE = (
    (re.compile(r"/torch/utils/data/"), DATA),
    (re.compile(r"/torch/distributed/(distributed_c10d|_functional_collectives)"), COMMUNICATION),
    (re.compile(r"/torch/(nn|optim|autograd|amp|_dynamo|_inductor)/"), COMPUTE),
)
_ENDS_A_STATEMENT = ("STORE_", "POP_", "JUMP", "RETURN_")
_VARIABLES = ("_FAST", "_NAME", "_GLOBAL", "_DEREF")


class _Statement(NamedTuple):
    instructions: list[dis.Instruction]

    def names(self, action: str) -> set[str]:
        """The variables that it loads, or stores."""
        values = [
            one.argval
            for one in self.instructions
            if one.opname.startswith(action) and any(kind in one.opname for kind in _VARIABLES)
        ]
        return {name for value in values for name in (value if type(value) is tuple else [value])}

    def is_loop_around(self, offset: int) -> bool:
        first = self.instructions[0]
        return first.opname == "FOR_ITER" and first.offset < offset < first.argval


def look(timeline: Timeline, seconds: float) -> None:
    """`seconds` is the time since the look before."""
    measured, frame = timeline.part, other_threads.frame_of(timeline.thread)
    if measured < EVALUATION and frame and timeline.step_calls:
        told = _part_at(frame, timeline) if measured == OTHER else measured
        timeline.add_look((measured, told, stacks.own_line(frame) or "", seconds))


def _part_at(frame: FrameType, timeline: Timeline) -> int:
    if not getattr(timeline.model(), "training", True):
        return EVALUATION
    by_file = OTHER
    while frame.f_back and not _calls_steps(frame, timeline):
        file = frame.f_code.co_filename
        by_file = next((part for path, part in _PART_BY_FILE if path.search(file)), by_file)
        frame = frame.f_back
    if not _calls_steps(frame, timeline):
        return by_file
    roles = _roles(frame.f_code, timeline.step_calls[frame.f_code])
    part, is_certain = next(role for start, *role in reversed(roles) if start <= frame.f_lasti)
    return part if is_certain or by_file == OTHER else by_file


def _calls_steps(frame: FrameType, timeline: Timeline) -> bool:
    code = frame.f_code
    return code in timeline.step_calls and stacks.owner_of[code.co_filename] is not stacks.PLUMBING


@functools.lru_cache(64)
def _roles(code: CodeType, step_at: int) -> list[tuple[int, int, bool]]:
    """For each statement: where it starts, its part, and whether that holds whatever it calls."""
    statements = _statements(code)
    step = next(s for s in reversed(statements) if s.instructions[0].offset <= step_at)
    given = step.names("LOAD")
    for earlier in reversed(statements[: statements.index(step)]):
        if earlier.names("STORE") & given:
            given |= earlier.names("LOAD")
    roles = [(-1, OTHER, False)]
    for statement in statements:
        iterates = statement.is_loop_around(step_at) or "next" in statement.names("LOAD")
        if statement is step:
            part = COMPUTE
        else:
            part = DATA if iterates or statement.names("STORE") & given else OTHER
        roles.append((statement.instructions[0].offset, part, iterates))
    return roles


def _statements(code: CodeType) -> list[_Statement]:
    found, has_ended = list[_Statement](), True
    for one in dis.get_instructions(code):
        is_unpacking = one.opname.startswith(("STORE_", "UNPACK_"))
        if one.opname == "FOR_ITER" or (has_ended and not (is_unpacking and found)):
            found.append(_Statement([]))
        found[-1].instructions.append(one)
        has_ended = one.opname.startswith(_ENDS_A_STATEMENT)
    return found

"""Records what torch.compile compiles and why, and charges that work to the part `compile`.

Dynamo has callbacks for this, but `torch.compiler.reset()` removes them. So what runs them is
wrapped. None of these hooks runs in a step that compiles nothing.
"""

import collections
import os
import re
import sys
import textwrap
import threading
from time import perf_counter
from types import CodeType
from typing import Any

from msgspec.structs import replace

from distlog.events.codec import REDACTED
from distlog.events.compiling import Compilation, CompileLimit
from distlog.events.secret_names import secrecy_of
from distlog.integrations.process import stacks
from distlog.integrations.torch import module_calls
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, before, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import never_compile, recompile_checks

_GUARD_CHARACTERS = 300
_MOST_LIMITS = 32  # these events are essential, and a model with many graph breaks has many
_COMPILE_ID = re.compile(r"^[\d/_!]+: ")
_REMARK = re.compile(r"\s+(#|\(HINT:).*")  # it quotes the job's source


class _Work:
    """Dynamo is at work on one function."""

    def __init__(self, event: Compilation | None) -> None:
        self.event = event  # None if the function is not known
        self.limit: str | None = None  # the setting that it has run into
        self.outer_part = active().core.enter_compile(module_calls.in_backward())
        self.began = perf_counter()


class _UnderWay(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Work] = []  # the innermost last
        self.deferred: _Work | None = None


_under_way = _UnderWay()
_compiles: collections.Counter[str] = collections.Counter()  # by function
_by_compile_id: dict[str, Compilation] = {}
_given_up: set[str] = set()


def _attach_frames(module: Any) -> None:
    find_reasons, check_limit = recompile_checks(module)
    wrap(module, "_compile", _wrap_compile)
    wrap(module, find_reasons, after(_note_reasons))
    wrap(module, check_limit, after(_note_limit))


def _wrap_compile(original: Any) -> Any:
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        has_begun = _begin_frame(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            if has_begun:
                _end(_under_way.frames.pop())

    return compile_frame


@guarded
def _begin_frame(code: CodeType, *args: Any, compile_id: object = None, **kwargs: Any) -> bool:
    name = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno} in {code.co_name}"
    event = _by_compile_id[str(compile_id)] = Compilation(
        name=name, number=_compiles[name], duration_ms=0
    )
    if stacks.owner_of[code.co_filename] is not stacks.OWN:
        event.site = stacks.own_line(sys._getframe())
    _under_way.frames.append(_Work(event))
    return True


def _begin_deferred(handler: Any, about: Any = None, *args: Any, **kwargs: Any) -> None:
    """Outside a frame's compile, the callbacks announce work that an earlier one had put off."""
    if not (_under_way.frames or _under_way.deferred):
        earlier = _by_compile_id.get(getattr(about, "compile_id", ""))
        _under_way.deferred = _Work(earlier and replace(earlier, guard=None, is_deferred=True))


def _end_deferred(*args: Any, **kwargs: Any) -> None:
    if not _under_way.frames and (work := _under_way.deferred):
        _under_way.deferred = None
        _end(work)


def _note_reasons(reasons: Any, *args: Any, **kwargs: Any) -> None:
    """There is a reason for each of the function's graphs, the one that was used last first."""
    if reasons and _under_way.frames and (event := _under_way.frames[-1].event):
        event.guard = guard_text(str(reasons[0])) or None


def guard_text(reason: str) -> str:
    """Keeps what the guard looks at, and no text or secret that the job held there."""
    line = _COMPILE_ID.sub("", reason.partition("\n")[0])
    subject, equals, value = line.partition(" == ")
    value = _REMARK.sub("", value)
    if value and (secrecy_of(subject) or "'" in value or '"' in value):
        value = REDACTED
    # It is cut between words, since half a secret would not be recognised as one.
    text = _REMARK.sub("", f"{subject}{equals}{value}")
    return textwrap.shorten(text, _GUARD_CHARACTERS, placeholder=" ...", break_on_hyphens=False)


def _note_limit(verdict: Any, *args: Any, **kwargs: Any) -> None:
    is_exceeded, limit = verdict
    if is_exceeded and _under_way.frames:
        _under_way.frames[-1].limit = str(limit)


@guarded
def _end(work: _Work) -> None:
    active().core.leave(work.outer_part)
    if work.event and work.limit:
        _record_limit(work.event, work.limit)
    elif work.event:
        _compiles[work.event.name] += not work.event.is_deferred
        duration_ms = round((perf_counter() - work.began) * 1000, 1)
        active().observe(replace(work.event, duration_ms=duration_ms))


def _record_limit(refused: Compilation, limit: str) -> None:
    if refused.name not in _given_up and len(_given_up) < _MOST_LIMITS:
        _given_up.add(refused.name)
        active().observe(
            CompileLimit(
                name=refused.name,
                compiles=refused.number,
                limit=limit,
                guard=refused.guard,
                site=refused.site,
            )
        )


def _attach_callbacks(module: Any) -> None:
    handler = module.CompilationCallbackHandler
    wrap(handler, "run_start_callbacks", before(never_compile(_begin_deferred)))
    wrap(handler, "run_end_callbacks", after(never_compile(_end_deferred)))


INTEGRATION = Integration(
    "torch.compiling",
    {"torch._dynamo.callback": _attach_callbacks, "torch._dynamo.convert_frame": _attach_frames},
)

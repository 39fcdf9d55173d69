"""Numbers the places from which calls are made, and describes each one once."""

import functools
import sys
from collections.abc import Callable, Hashable
from threading import get_ident
from types import FrameType
from typing import Any

from distlog.events.collectives import KNOWN_CALLERS, CallSite
from distlog.integrations.process import stacks
from distlog.integrations.process.stacks import OWN, PLUMBING, owner_of
from distlog.integrations.torch import module_calls
from distlog.integrations.torch.ledger.groups import Series
from distlog.recording import threads
from distlog.recording.hot import compiled
from distlog.recording.hot.core import Core

_MAX_KNOWN = 4096
_GLUE = ("_", "<", "wrapper", "wrapped", "inner", "decorate")  # how decorators' functions begin
_C10D = "torch/distributed/distributed_c10d.py"
_JOIN = "torch/distributed/algorithms/join.py"
OWNERS = (owner_of, PLUMBING, OWN)  # what the core in C needs to follow a path


def call_path(frame: FrameType | None) -> Hashable:
    """Returns the id of each caller's code and its offset, up to a few beyond the user's line.

    The twin in C returns a hash of them.
    """
    path: tuple[int, ...] = ()
    callers = -1  # until the user's line is found
    while frame is not None:
        code = frame.f_code
        owner = owner_of[code.co_filename]
        if owner is not PLUMBING:
            path += (id(code), frame.f_lasti)
            if callers >= 0 or owner is OWN:
                callers += 1
            if callers == KNOWN_CALLERS:
                break
        frame = frame.f_back
    return path


class Sites:
    __slots__ = ("__dict__", "known", "last_pass", "read_pass")  # for the core in C

    def __init__(self, emit: Callable[[CallSite], None], core: Core) -> None:
        self.known: dict[tuple[object, ...], int] = {}  # the core in C builds the same keys
        self._emit, self._core = emit, core
        self._call_path: Callable[[FrameType | None], Hashable] = call_path
        if compiled.extension:
            self._call_path = functools.partial(compiled.extension.call_path, OWNERS)
        self.read_pass = module_calls.reader_of_backward_pass()
        self.last_pass: tuple[int, Hashable] = -1, None  # its id, and the path that started it
        self._codes: list[object] = []  # alive, so that their ids stay theirs
        self._count = 0

    def number(
        self, series: Series, op: str, tensor: Any, root: int | None, issuer: str | None = None
    ) -> int:
        # A GPU's backward pass has a thread with no user's code, so the caller of the pass counts.
        backward_pass = -1 if get_ident() == self._core.thread else self.read_pass()
        if backward_pass == -1:
            path = self._call_path(sys._getframe(1))
        else:
            last_pass, path = self.last_pass
            if backward_pass != last_pass:
                path = self._call_path(stacks.main_frame())
                self.last_pass = backward_pass, path
        key = series, op, tensor is None or tensor.dtype, root, issuer, path
        found = self.known.get(key)
        if found is None:
            start = sys._getframe(1) if backward_pass == -1 else stacks.main_frame()
            found = self._describe(start, series, op, tensor, root, issuer)
            self.known[key] = found
        return found

    def with_no_line(self, series: Series, op: str) -> int:
        return self._add(CallSite(number=0, group=series.event.number, op=op))

    def _describe(
        self,
        start: FrameType | None,
        series: Series,
        op: str,
        tensor: Any,
        root: int | None,
        issuer: str | None,
    ) -> int:
        if len(self.known) >= _MAX_KNOWN:
            self.known, self._codes = {}, []
        frames, frame = [], start
        while frame:
            frames.append(frame)
            frame = frame.f_back
        self._codes += [frame.f_code for frame in frames]
        if tensor is not None:
            series.device = tensor.device
        codes = (frame.f_code for frame in frames)
        c10d_functions = {code.co_name for code in codes if code.co_filename.endswith(_C10D)}
        site = CallSite(
            number=0,
            group=series.event.number,
            op=op,
            dtype=None if tensor is None else str(tensor.dtype).removeprefix("torch."),
            first_values=None if tensor is None else tensor.numel(),
            root=root if root is None or not 0 <= root < len(series.ranks) else series.ranks[root],
            issuer=issuer,
            site=stacks.own_line(start),
            via=_called_function(frames),
            stack=stacks.without_plumbing(start),
            in_handler=sys.exc_info()[1] is not None,
            in_thread=get_ident() != threads.training().ident,
            joined=any(_is_joining(frame) for frame in frames),
            blocking=not c10d_functions.isdisjoint(("send", "recv")),
            batched=series.is_batching or "batch_isend_irecv" in c10d_functions,
        )
        return self._add(site)

    def _add(self, site: CallSite) -> int:
        site.number, self._count = self._count, self._count + 1
        self._emit(site)
        return site.number


def _is_joining(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith(_JOIN) and frame.f_code.co_name == "__exit__"


def _called_function(frames: list[FrameType]) -> str | None:
    """Returns the public library function that the user's line called. `frames` go outward."""
    found = None
    for frame in frames:
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if owner_of[frame.f_code.co_filename] is OWN:
            break
        if not name.startswith(_GLUE) and not str(module).startswith("distlog."):
            found = f"{module}.{name}"
    return found

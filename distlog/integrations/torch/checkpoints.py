"""Records saves and loads through torch.save, torch.load and torch.distributed.checkpoint."""

import io
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from distlog.events.job import Limit
from distlog.events.timing import CHECKPOINT, COMPUTE, DATA, LOAD, SAVE, Checkpoint
from distlog.events.urls import is_url, public
from distlog.interruptions import ignoring
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import (
    OUR_FILES,
    Wrapper,
    arguments_of,
    between_graphs,
    timed_as,
    wrap,
)
from distlog.recording.place import CHILD
from distlog.recording.recorder import active
from distlog.recording.torch_versions import never_compile

_STATE_KEY = re.compile(r".*\.(weight|bias)|bias|param_groups|.*state_dict")
_STATE_PATH = re.compile(r"(ckpt|checkpoint)[^/]*(/[^/]*)?$", re.IGNORECASE)
_MAX_KEYS, _MAX_DEPTH = 20, 3
_MAX_OTHER_FILES = 100  # a job may keep each sample, or each step's output, in a file
_numbers, _other_files = itertools.count(), itertools.count()
_in_background: set[str] = set()  # the paths of asynchronous saves
_just_saved: list["_Call"] = []


class _Call:
    def __init__(self, op: str, function: str, path: str, is_state: bool) -> None:
        self.event = Checkpoint(
            number=next(_numbers), op=op, function=function, path=path, is_state=is_state
        )
        self._step, self._began = active().steps.number, perf_counter()
        self._inode = 0
        if is_state:
            self._record()

    def end(self, error: BaseException | None, **facts: Any) -> None:
        duration_ms = round((perf_counter() - self._began) * 1000, 3)
        failure = error and type(error).__name__
        self.event = replace(self.event, duration_ms=duration_ms, error=failure, **facts)
        others = 0 if self.event.is_state else next(_other_files)
        if others < _MAX_OTHER_FILES:
            self._record()
        elif others == _MAX_OTHER_FILES:
            active().observe(Limit(what="saves and loads of files that are no checkpoints"))
        if self.event.op == SAVE and self.event.is_state and not error:
            with ignoring(OSError):
                self._inode = os.stat(self.event.path).st_ino
                _just_saved.append(self)
            if _follow_renames not in active().steps.before_step:
                active().steps.before_step.append(_follow_renames)

    def follow_rename(self) -> None:
        """A careful script saves under another name first."""
        if not os.path.exists(self.event.path):
            with ignoring(OSError), os.scandir(os.path.dirname(self.event.path)) as entries:
                if found := next((one for one in entries if one.inode() == self._inode), None):
                    self.event = replace(self.event, path=found.path)
                    self._record()

    def _record(self) -> None:
        active().observe(self.event, self._step)


@guarded
def _follow_renames() -> None:
    while _just_saved:
        _just_saved.pop().follow_rename()


Begin = Callable[[dict[str, Any]], _Call | None]  # is given the arguments by name
End = Callable[[_Call, dict[str, Any], Any, BaseException | None], None]  # and then the result


def _attach_torch(torch: Any) -> None:
    module = torch.serialization
    wrap(module, "save", _recording(_begin_save, _end_file, is_pause=True))
    wrap(module, "load", _recording(_begin_load, _end_load, is_pause=False))
    torch.save, torch.load = module.save, module.load
    active().on_finish.append(_follow_renames)


def _attach_distributed(package: Any) -> None:
    saver, loader = package.state_dict_saver, package.state_dict_loader
    wrap(saver, "_save_state_dict", _recording(_begin_folder(SAVE), _end_folder, is_pause=True))
    wrap(loader, "_load_state_dict", _recording(_begin_folder(LOAD), _end_folder, is_pause=True))
    wrap(saver, "async_save", _recording(_begin_background, _end_background, is_pause=True))
    package.async_save = saver.async_save


def _recording(begin: Begin, end: End, is_pause: bool) -> Wrapper:
    def wrapper(original: Any) -> Any:
        run, finish = timed_as(CHECKPOINT)(original) if is_pause else original, guarded(end)
        torch = sys.modules["torch"]

        @guarded
        def start(args: Any, kwargs: Any) -> tuple[_Call, dict[str, Any]] | None:
            arguments = arguments_of(original, args, kwargs) if _is_the_ranks_own() else {}
            begun = begin(arguments) if arguments else None
            return (begun, arguments) if begun else None

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not (started := start(args, kwargs)):
                return original(*args, **kwargs)
            result, has_returned = None, False
            try:
                result, has_returned = run(*args, **kwargs), True
                return result
            finally:
                finish(*started, result, None if has_returned else sys.exc_info()[1])

        never_compile(start)  # and with it, every function that is guarded
        return between_graphs(call)

    return wrapper


def _is_the_ranks_own() -> bool:
    """Not a dataset's, whether it is read here or in a worker."""
    recorder = active()
    if recorder.place and recorder.place.role == CHILD:
        return False
    return recorder.timeline.part != DATA or threading.get_ident() != recorder.timeline.thread


def _is_called_by_torch() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(OUR_FILES):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("torch.")


def _path_of(target: Any) -> str | None:
    """None for a buffer in memory."""
    if isinstance(target, io.IOBase):
        target = getattr(target, "name", None)
    if not isinstance(target, str | os.PathLike):
        return None
    path = os.fsdecode(target)
    return public(path) if is_url(path) else os.path.abspath(path)


def _holds_state(value: Any, depth: int = 0) -> bool:
    """By types and keys alone, so that none of the job's code runs."""
    cls = type(value)
    if issubclass(cls, sys.modules["torch"].nn.Module):
        return True
    if depth == _MAX_DEPTH or not (issubclass(cls, dict) or cls in (list, tuple)):
        return False
    if issubclass(cls, dict) and "_metadata" in getattr(value, "__dict__", ()):  # a state_dict()
        return True
    items = dict.items(value) if issubclass(cls, dict) else enumerate(value)
    return any(
        (type(key) is str and _STATE_KEY.fullmatch(key)) or _holds_state(item, depth + 1)
        for key, item in itertools.islice(items, _MAX_KEYS)
    )


def _begin_save(arguments: dict[str, Any]) -> _Call | None:
    return _begin_file(SAVE, arguments.get("f"), arguments.get("obj"))


def _begin_load(arguments: dict[str, Any]) -> _Call | None:
    return _begin_file(LOAD, arguments.get("f"), None)


def _begin_file(op: str, target: Any, content: Any) -> _Call | None:
    if _is_called_by_torch() or not (path := _path_of(target)):
        return None
    return _Call(op, f"torch.{op}", path, bool(_STATE_PATH.search(path)) or _holds_state(content))


def _end_file(call: _Call, arguments: object, result: Any, error: BaseException | None) -> None:
    # What a load that fails before the first step would have held is unknown, and likely state.
    fails_to_resume = error is not None and call.event.op == LOAD and not active().steps.number
    facts: dict[str, Any] = {
        "is_state": call.event.is_state or fails_to_resume or _holds_state(result)
    }
    with ignoring(OSError):
        status = os.stat(call.event.path)
        facts |= {"size_bytes": status.st_size, "modified_ns": status.st_mtime_ns}
    call.end(error, **facts)


def _end_load(call: _Call, arguments: object, result: Any, error: BaseException | None) -> None:
    """Only now is it known to be a checkpoint, and not a file of batches."""
    _end_file(call, arguments, result, error)
    timeline = active().timeline
    if (
        call.event.is_state
        and timeline.thread == threading.get_ident()
        and timeline.part <= COMPUTE
    ):
        timeline.move((call.event.duration_ms or 0) / 1000, timeline.part, CHECKPOINT)


def _folder_of(arguments: dict[str, Any]) -> str:
    storage = arguments.get("storage_writer") or arguments.get("storage_reader")
    given = arguments.get("checkpoint_id") or getattr(storage, "path", None)
    return _path_of(given) or f"<{type(storage).__name__}>"


def _begin_folder(op: str) -> Begin:
    def begin(arguments: dict[str, Any]) -> _Call | None:
        path = _folder_of(arguments)
        is_recorded = op == SAVE and path in _in_background
        return None if is_recorded else _Call(op, f"torch.distributed.checkpoint.{op}", path, True)

    return begin


def _end_folder(
    call: _Call, arguments: dict[str, Any], metadata: Any, error: BaseException | None
) -> None:
    """The size is that of all ranks' files, so rank 0 alone adds it up."""
    place = active().place
    stored = getattr(metadata or arguments.get("storage_reader"), "storage_data", None)
    items = stored.values() if isinstance(stored, dict) and not (place and place.rank) else ()
    call.end(error, size_bytes=sum(getattr(item, "length", 0) for item in items) or None)


def _begin_background(arguments: dict[str, Any]) -> _Call:
    _in_background.add(path := _folder_of(arguments))
    return _Call(SAVE, "torch.distributed.checkpoint.async_save", path, True)


def _end_background(
    call: _Call, arguments: object, result: Any, error: BaseException | None
) -> None:
    @guarded
    def end(future: Any) -> None:
        _in_background.discard(call.event.path)
        if future is None or future.cancelled():
            call.end(error or InterruptedError())
        else:
            failure = future.exception()
            _end_folder(call, {}, None if failure else future.result(), failure)

    if error:
        end(None)
    else:
        getattr(result, "upload_completion", result).add_done_callback(end)


INTEGRATION = Integration(
    "torch.checkpoints",
    {"torch": _attach_torch, "torch.distributed.checkpoint": _attach_distributed},
)

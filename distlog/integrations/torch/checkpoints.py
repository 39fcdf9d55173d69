"""Records saves and loads through torch, its distributed checkpoints, safetensors and Lightning."""

import io
import itertools
import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from distlog.events.job import Limit
from distlog.events.timing import CHECKPOINT, COMPUTE, DATA, LOAD, NO_WEIGHTS, SAVE, Checkpoint
from distlog.events.urls import is_url, public
from distlog.integrations.torch import resuming
from distlog.integrations.torch.saved_contents import (
    contents_of,
    is_named_like_state,
    is_only_tensors,
)
from distlog.integrations.torch.state import fingerprints
from distlog.interruptions import ignoring
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import (
    OUR_FILES,
    Wrapper,
    after,
    arguments_of,
    between_graphs,
    timed_as,
    wrap,
)
from distlog.recording.place import CHILD
from distlog.recording.recorder import active
from distlog.recording.torch_versions import never_compile
from distlog.store import disks
from distlog.store.saved_files import Stamp, renamed_to, stamp_of

_MAX_OTHER_FILES = 100  # a job may keep each sample, or each step's output, in a file
_numbers, _other_files = itertools.count(), itertools.count()
_in_background: set[str] = set()  # the paths of asynchronous saves
_written_bytes: dict[str | None, int] = {}  # by the path of a distributed save that is ending
_just_saved: list["_Call"] = []


class _Call:
    def __init__(self, op: str, function: str, path: str, **facts: Any) -> None:
        self.event = Checkpoint(number=next(_numbers), op=op, function=function, path=path, **facts)
        self._step, self._began = active().steps.number, perf_counter()
        self._stamp: Stamp | None = None
        self._inodes: set[int | None] = set()  # of what was saved, and of its folder
        if self.event.is_state:
            self._record()
            if op == SAVE:
                fingerprints.note_save()

    def take_stamp(self, error: BaseException | None) -> None:
        """A call that worked shows that its disk answers. One that failed may have timed out."""
        path = self.event.path
        if not os.path.isabs(path) or (error and not disks.is_local(path)):
            return
        with ignoring(OSError):
            if stamp := stamp_of(path):
                self.event, self._stamp = replace(self.event, **stamp._asdict()), stamp

    def end(self, error: BaseException | None, **facts: Any) -> None:
        duration_ms = round((perf_counter() - self._began) * 1000, 3)
        failure = error and type(error).__name__
        self.event = replace(self.event, duration_ms=duration_ms, error=failure, **facts)
        others = 0 if self.event.is_state else next(_other_files)
        if others < _MAX_OTHER_FILES:
            self._record()
        elif others == _MAX_OTHER_FILES:
            active().observe(Limit(what="saves and loads of files that are no checkpoints"))
        if self.event.op == SAVE and self.event.is_state and self._stamp and not error:
            self._look_again_at_next_step()

    def _look_again_at_next_step(self) -> None:
        """A network disk may have frozen by then, so there the look is left to the run's reader."""
        folder = os.path.dirname(self.event.path)
        if all(map(disks.is_local, (self.event.path, folder, os.path.dirname(folder)))):
            with ignoring(OSError):
                self._inodes = {os.stat(path).st_ino for path in (self.event.path, folder)}
                _just_saved.append(self)
            if _follow_renames not in active().steps.before_step:
                active().steps.before_step.append(_follow_renames)

    def follow_rename(self) -> None:
        """A careful script saves under another name first, and some upload a file and delete it."""
        path = self.event.path
        if not self._stamp or (now := stamp_of(path)) == self._stamp:
            return
        # Any other entry of a folder may be the mount point of a network disk.
        if found := renamed_to(path, self._stamp, lambda entry: entry.inode() in self._inodes):
            self.event = replace(self.event, path=found)
            self._record()
        elif now is None:
            self.event = replace(self.event, is_gone=True)
            self._record()

    def _record(self) -> None:
        active().observe(self.event, self._step)


@guarded
def _follow_renames() -> None:
    while _just_saved:
        with ignoring(OSError):
            _just_saved.pop().follow_rename()


Begin = Callable[[dict[str, Any]], _Call | None]  # is given the arguments by name
End = Callable[[_Call, dict[str, Any], Any, BaseException | None], None]  # and then the result


def _attach_torch(torch: Any) -> None:
    module = torch.serialization
    wrap(module, "save", _saving("torch.save", target="f", content="obj"))
    wrap(module, "load", _loading("torch.load", target="f"))
    torch.save, torch.load = module.save, module.load
    active().on_finish.append(_follow_renames)


def _attach_safetensors(module: Any) -> None:
    """`save_model` and `load_model` call these two."""
    wrap(module, "save_file", _saving("safetensors.torch.save_file", "filename", "tensors"))
    wrap(module, "load_file", _loading("safetensors.torch.load_file", "filename"))


def _attach_lightning(module: Any) -> None:
    """Lightning gives torch.save a buffer, and then writes that buffer through fsspec."""
    saving = _saving("lightning.save_checkpoint", target="path", content="checkpoint")
    wrap(module.TorchCheckpointIO, "save_checkpoint", saving)


def _attach_distributed(package: Any) -> None:
    saver, loader = package.state_dict_saver, package.state_dict_loader
    wrap(saver, "_save_state_dict", _recording(_begin_folder(SAVE), _end_folder, is_pause=True))
    wrap(loader, "_load_state_dict", _recording(_begin_folder(LOAD), _end_folder, is_pause=True))
    wrap(saver, "async_save", _recording(_begin_background, _end_background, is_pause=True))
    package.async_save = saver.async_save
    wrap(package.filesystem._FileSystemWriter, "finish", after(_count_written))


def _count_written(result: None, writer: Any, metadata: Any, results: list[list[Any]]) -> None:
    """On torch 2.11, the metadata that a save returns has no sizes."""
    sizes = (item.size_in_bytes for of_rank in results for item in of_rank)
    _written_bytes[_path_of(writer.path)] = sum(sizes)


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


def _saving(function: str, target: str, content: str) -> Wrapper:
    """`target` and `content` are the names of the function's arguments."""

    def begin(arguments: dict[str, Any]) -> _Call | None:
        if _is_called_by_torch() or not (path := _path_of(arguments.get(target))):
            return None
        return _Call(SAVE, function, path, **contents_of(arguments.get(content), path)._asdict())

    return _recording(begin, _end_save, is_pause=True)


def _loading(function: str, target: str) -> Wrapper:
    def begin(arguments: dict[str, Any]) -> _Call | None:
        if _is_called_by_torch() or not (path := _path_of(arguments.get(target))):
            return None
        return _Call(LOAD, function, path, is_state=is_named_like_state(path))

    return _recording(begin, _end_load, is_pause=False)


def _end_save(call: _Call, arguments: object, result: Any, error: BaseException | None) -> None:
    call.take_stamp(error)
    call.end(error)
    if not error:
        fingerprints.note_saved()


def _end_load(call: _Call, arguments: object, result: Any, error: BaseException | None) -> None:
    """Only now is it known to be a checkpoint, and not a file of batches."""
    call.take_stamp(error)
    if error:
        # What a load that fails before the first step would have held is unknown, and likely state.
        call.end(error, is_state=call.event.is_state or not active().steps.number)
    else:
        call.end(None, **contents_of(result, call.event.path)._asdict())
        if call.event.holds != NO_WEIGHTS:
            resuming.note_load(call.event.path, is_only_tensors(result))
            fingerprints.note_load(call.event.path, result)
    timeline = active().timeline
    if (
        call.event.is_state
        and timeline.thread == threading.get_ident()
        and timeline.part <= COMPUTE
    ):
        active().core.move((call.event.duration_ms or 0) / 1000, timeline.part, CHECKPOINT)


def _folder_of(arguments: dict[str, Any]) -> str:
    storage = arguments.get("storage_writer") or arguments.get("storage_reader")
    given = arguments.get("checkpoint_id") or getattr(storage, "path", None)
    return _path_of(given) or f"<{type(storage).__name__}>"


def _folder_call(op: str, function: str, arguments: dict[str, Any]) -> _Call:
    path = _folder_of(arguments)
    holds = contents_of(arguments.get("state_dict"), path).holds
    # An object of the job's may hand over weights that cannot be seen in it.
    known = None if holds == NO_WEIGHTS else holds
    return _Call(op, f"torch.distributed.checkpoint.{function}", path, is_state=True, holds=known)


def _begin_folder(op: str) -> Begin:
    def begin(arguments: dict[str, Any]) -> _Call | None:
        is_recorded = op == SAVE and _folder_of(arguments) in _in_background
        return None if is_recorded else _folder_call(op, op, arguments)

    return begin


def _end_folder(
    call: _Call, arguments: dict[str, Any], metadata: Any, error: BaseException | None
) -> None:
    """The size is that of all ranks' files, so rank 0 alone adds it up."""
    place = active().place
    is_first_rank = not (place and place.rank)
    stored = getattr(metadata or arguments.get("storage_reader"), "storage_data", None)
    items = stored.values() if isinstance(stored, dict) and is_first_rank else ()
    written = _written_bytes.pop(call.event.path, None)
    if is_first_rank:
        call.take_stamp(error)
    size_bytes = sum(getattr(item, "length", 0) for item in items) or written
    call.end(error, size_bytes=size_bytes if is_first_rank else None)
    if call.event.op == LOAD and not error:
        resuming.note_load(call.event.path, is_only_weights=False)
        # The load fills the given tensors in place, and may leave out those that it does not find.
        planner = arguments.get("planner")
        is_partial = getattr(planner, "allow_partial_load", False)
        keys = planner.metadata.state_dict_metadata if planner and is_partial else None
        fingerprints.note_load(call.event.path, arguments.get("state_dict"), keys)
    elif not error:
        fingerprints.note_saved()


def _begin_background(arguments: dict[str, Any]) -> _Call:
    _in_background.add(_folder_of(arguments))
    return _folder_call(SAVE, "async_save", arguments)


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
    {
        "torch": _attach_torch,
        "torch.distributed.checkpoint": _attach_distributed,
        "safetensors.torch": _attach_safetensors,
        "lightning.fabric.plugins.io.torch_io": _attach_lightning,
        "lightning_fabric.plugins.io.torch_io": _attach_lightning,
    },
)

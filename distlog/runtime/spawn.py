"""Makes the caller of `torch.multiprocessing.spawn` the launcher of its ranks."""

import atexit
import contextlib
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from distlog.events.job import NO_LAUNCHER, SPAWN
from distlog.integrations import failures
from distlog.recording import place
from distlog.recording.guard import guarded
from distlog.recording.patching import arguments_of, when_imported, wrap
from distlog.recording.place import LAUNCHER, RANK, Place
from distlog.recording.recorder import active
from distlog.runtime import identity, launcher

_launched: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()


def install() -> None:
    when_imported("torch.multiprocessing.spawn", _attach)


def _attach(module: Any) -> None:
    wrap(module, "start_processes", _wrap_start)
    wrap(module, "_wrap", _wrap_child)
    wrap(module.ProcessContext, "__init__", _wrap_context)
    wrap(module.ProcessContext, "join", _wrap_join)


def _wrap_start(original: Any) -> Any:
    def start_processes(*args: Any, **kwargs: Any) -> Any:
        _become_launcher(arguments_of(original, args, kwargs).get("nprocs", 1))
        return original(*args, **kwargs)

    return start_processes


@guarded
def _become_launcher(ranks: int) -> None:
    recorder = active()
    here = recorder.place or identity.locate(recorder.settings)
    again = (here.launcher, here.role) == (SPAWN, LAUNCHER)
    first = (here.launcher, here.role) == (NO_LAUNCHER, RANK)
    if not (first or again) or sys.modules["torch"].distributed.is_initialized():
        return  # a rank's helpers are its children, not ranks
    scratch = tempfile.mkdtemp(prefix="distlog-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    here = replace(here, launcher=SPAWN, role=LAUNCHER, rank=None, world_size=ranks)
    recorder.move(replace(here, attempt=here.attempt + again, scratch=scratch))
    recorder.emit(launcher.start_event(SPAWN, ranks))


def _wrap_context(original: Any) -> Any:
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        here = active().place
        if here and (here.launcher, here.role) == (SPAWN, LAUNCHER):
            _launched[self] = here

    return init


def _wrap_child(original: Any) -> Any:
    def run_child(function: Any, index: int, *args: Any) -> None:
        def observed(*args: Any) -> None:
            _become_rank(index)
            try:
                function(*args)
            except Exception as error:  # torch passes it to the parent, past every excepthook
                failures.record(error, "uncaught")
                raise

        original(observed, index, *args)

    return run_child


@guarded
def _become_rank(index: int) -> None:
    recorder, parent = active(), place.inherited()
    if parent and parent.launcher == SPAWN and parent.rank is None:
        recorder.move(replace(parent, role=RANK, rank=index))


def _wrap_join(original: Any) -> Any:
    def join(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            done = original(self, *args, **kwargs)
        except Exception as error:
            _record_exits(self, getattr(error, "error_index", None))
            raise
        if done:
            _record_exits(self, None)
        return done

    return join


@guarded
def _record_exits(context: Any, first_failed: int | None) -> None:
    if not (here := _launched.pop(context, None)):
        return
    for index, process in enumerate(context.processes):
        # On several nodes, init_process_group gave the child another rank, and maybe another run.
        theirs = replace(here, rank=index)
        with contextlib.suppress(OSError):
            joined = Path(here.scratch or "", str(process.pid)).read_bytes()
            theirs = msgspec.json.decode(joined, type=Place)
        if active().place and theirs.identity != here.identity:
            here = replace(here, identity=theirs.identity)
            active().move(here)
        stopped = first_failed not in (None, index) and process.exitcode in (-15, -9)
        active().emit(launcher.exit_event(theirs, theirs.rank or 0, process.exitcode, stopped))

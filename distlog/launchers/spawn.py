"""Makes the caller of `torch.multiprocessing.spawn` the launcher of its ranks."""

import atexit
import shutil
import sys
import weakref
from typing import Any

from msgspec.structs import replace

from distlog.events.job import Abilities
from distlog.integrations.process import exceptions
from distlog.launchers import aborts, naming, reports
from distlog.launchers.launcher import Launcher
from distlog.recording import place
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, arguments_of, transparent, wrap
from distlog.recording.place import RANK, Place
from distlog.recording.recorder import active, new_scratch

LAUNCHER = Launcher("spawn", Abilities(sees_exit_codes=True))
_launched: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()


def _attach(module: Any) -> None:
    wrap(module, "start_processes", _wrap_start)
    wrap(module, "_wrap", _wrap_child)
    wrap(module.ProcessContext, "__init__", after(_remember))
    wrap(module.ProcessContext, "join", _wrap_join)


def _is_ours(where: Place | None) -> bool:
    return where is not None and (where.launcher, where.role) == (LAUNCHER.name, place.LAUNCHER)


def _wrap_start(original: Any) -> Any:
    def start_processes(*args: Any, **kwargs: Any) -> Any:
        _become_launcher(arguments_of(original, args, kwargs).get("nprocs", 1))
        return original(*args, **kwargs)

    return start_processes


@guarded
def _become_launcher(ranks: int) -> None:
    before = active().where()
    may_launch = before.is_own_launcher or _is_ours(before)
    if not may_launch or sys.modules["torch"].distributed.is_initialized():
        return  # what a rank spawns are its children, not ranks
    if scratch := new_scratch():
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    here = replace(
        before,
        launcher=LAUNCHER.name,
        abilities=LAUNCHER.abilities,
        role=place.LAUNCHER,
        attempt=before.attempt + 1 if _is_ours(before) else before.attempt,
        rank=None,
        world_size=ranks,
        scratch=scratch,
    )
    if before.is_presumed:  # each of the scheduler's tasks may start a job of its own
        identity = naming.of_task(before.settings, ["python", *sys.argv])[0]
        here = replace(here, identity=identity, is_presumed=False)
    aborts.begin_attempt()
    active().move(here)
    active().emit(reports.start_event(here))


def _remember(result: object, context: Any, *args: Any, **kwargs: Any) -> None:
    if (here := active().place) and _is_ours(here):
        _launched[context] = here


def _wrap_child(original: Any) -> Any:
    def run_child(*args: Any, **kwargs: Any) -> Any:
        if not args:
            return original(**kwargs)
        return original(_Observed(args[0]), *args[1:], **kwargs)

    return run_child


class _Observed:
    """Wraps the user's function, which torch calls with the process's index first."""

    def __init__(self, function: Any) -> None:
        self.function = function

    @transparent
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _become_rank(*args[:1])
        try:
            return self.function(*args, **kwargs)
        except Exception as error:  # torch passes it to the parent, past every excepthook
            exceptions.record(error, "uncaught")
            raise


@guarded
def _become_rank(index: int) -> None:
    if (parent := place.inherited()) and _is_ours(parent):
        active().move(replace(parent, role=RANK, rank=index))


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
        theirs = reports.told_by_rank(here, process.pid) or replace(here, rank=index)
        if active().place and theirs.identity != here.identity:
            here = replace(here, identity=theirs.identity)
            active().move(here)
        stopped = first_failed not in (None, index) and process.exitcode in (-15, -9)
        active().emit(reports.exit_event(theirs, theirs.rank or 0, process.exitcode, stopped))


INTEGRATION = Integration("launchers.spawn", {"torch.multiprocessing.spawn": _attach})

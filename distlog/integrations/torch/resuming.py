"""Lets a run that resumes a recorded checkpoint go on from that checkpoint's step.

Rank 0 looks the step up, and tells the others through the job's own store. They may not have loaded
the file themselves, or may not see the earlier run, and all ranks must number their steps alike.
A script may make one step before it loads, to set up its optimizer's state, so they agree twice.
"""

import _thread
import sys
import time
from typing import Any

from distlog.integrations.torch.state import fingerprints
from distlog.interruptions import ignoring
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.place import RANK, Place
from distlog.recording.recorder import active
from distlog.recording.steps import BY_EVALUATION
from distlog.store.saved_files import stamp_of
from distlog.store.saved_steps import step_of_save

_SEARCH_SECONDS = 5  # the runs may lie on a network disk that is frozen
_WAIT_SECONDS = 10  # for rank 0, which the first collective would wait for anyway
_MAX_SEARCHES = 8  # a job may load many files, and a checkpoint's own parts are few


class _Loads:
    def __init__(self, made: int) -> None:
        self.made = made  # the steps before these loads
        self.count = 0  # of checkpoints
        self.first_step = 0
        self.is_agreed = False


_loads: list[_Loads] = []


def _attach(torch: Any) -> None:
    active().on_fork.append(_start)
    _start()


def _start() -> None:
    _loads[:] = _Loads(0), _Loads(1)
    active().steps.find_first = _find_first


def note_load(path: str, is_only_weights: bool) -> None:
    """Weights alone from another run are a start for fine-tuning, or a teacher, and no resume."""
    recorder = active()
    made = recorder.steps.count if recorder.steps.source > BY_EVALUATION else 0
    if made >= len(_loads) or INTEGRATION.is_disabled:
        return
    place, loads = recorder.where(), _loads[made]
    if is_only_weights and not place.attempt:
        return
    loads.count += 1
    if place.rank or loads.count > _MAX_SEARCHES:
        return
    if (step := _search(place, path)) is not None:
        loads.first_step = step + 1
        _tell_peers(loads)


def go_on_from(step: int) -> None:
    """Takes the step that a framework has found in its own checkpoint."""
    if _loads:
        _loads[0].first_step, _loads[0].is_agreed = step, True


def _search(place: Place, path: str) -> int | None:
    found: list[int | None] = []
    running = _thread.allocate_lock()

    @guarded
    def search() -> None:
        try:
            with ignoring(OSError):
                if stamp := stamp_of(path):
                    directories = list(filter(None, (place.staging, place.settings.dir)))
                    found.append(step_of_save(directories, path, stamp))
        finally:
            running.release()

    running.acquire()
    _thread.start_new_thread(search, ())  # scripts join every thread that `threading` lists
    running.acquire(timeout=_SEARCH_SECONDS)
    return found[0] if found else None


def _find_first(made: int) -> int:
    loads = _loads[made]
    if not loads.is_agreed:
        loads.is_agreed = True
        _tell_peers(loads)
        _hear_rank_0(loads)
    return loads.first_step


@guarded
def _tell_peers(loads: _Loads) -> None:
    if (store := _store()) is not None and not active().where().rank:
        with ignoring(RuntimeError):  # the store's host has ended
            store.set(_key(loads), str(loads.first_step))


@guarded
def _hear_rank_0(loads: _Loads) -> None:
    """A rank that has loaded no checkpoint asks once, and does not wait."""
    if (store := _store()) is None or not active().where().rank:
        return
    deadline = time.monotonic() + (_WAIT_SECONDS if loads.count else 0)
    with ignoring(RuntimeError):
        while not (is_told := store.check([_key(loads)])) and time.monotonic() < deadline:
            time.sleep(0.01)
        if is_told:
            loads.first_step = int(store.get(_key(loads)))
    if loads.first_step:  # rank 0 may have loaded the checkpoint for all
        fingerprints.look_at_next_step()


def _store() -> Any:
    c10d, place = sys.modules.get("torch.distributed.distributed_c10d"), active().place
    has_peers = place and place.role == RANK and place.world_size > 1
    return c10d._get_default_store() if has_peers and c10d and c10d.is_initialized() else None


def _key(loads: _Loads) -> str:
    place = active().where()
    return f"distlog/first_step/{place.identity.id}/{place.attempt}/{loads.made}"


INTEGRATION = Integration("torch.resuming", {"torch": _attach})

"""Implements `distlog.gather()`, which brings the ranks' records together while the job runs."""

import sys
from typing import Any

from distlog.analysis.run import Run
from distlog.events.job import Gather
from distlog.interruptions import pass_on
from distlog.launchers import rank_end
from distlog.recording import recorder
from distlog.recording.guard import guarded, is_device_fault
from distlog.recording.notices import say_once
from distlog.recording.place import Place
from distlog.transport.collector import Collector
from distlog.transport.outbox import Outbox

_outboxes: dict[object, Outbox] = {}


def gather(group: Any = None) -> Run | None:
    """Sends each rank's new events to the group's rank 0, and returns the run there.

    This is a collective: every rank of `group` must call it, also where distlog is off. It returns
    None on the other ranks and where distlog is off. The run is merged when it is first read.
    """
    place = _prepare()
    dist: Any = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        if dist.get_rank(group) < 0:
            return None
        _exchange(dist, group or dist.group.WORLD, place)
        if dist.get_rank(group) != 0:
            return None
    return Run(place.home) if place else None


@guarded
def _prepare() -> Place | None:
    if recorder.current is None:
        return None
    recorder.current.open()
    rank_end.flush()
    recorder.current.emit(Gather())
    return recorder.current.place


def _exchange(dist: Any, group: Any, place: Place | None) -> None:
    from distlog.transport import collective

    outbox = collector = None
    if place:
        key = (place.spools, place.rank, dist.get_global_rank(group, 0))
        outbox = _outboxes.setdefault(key, Outbox(place.spools, f"-r{place.rank}-"))
        collector = Collector(place.run, place.settings.max_bytes, place.world_size)
    try:
        collective.exchange(group, outbox, place.folder if place else "", collector)
    except (RuntimeError, OSError, collective.NoMemory) as error:
        pass_on(error)
        # A lost peer shows in the job's own next collective. These would leave the peers waiting.
        if collective.is_out_of_memory(error) or is_device_fault(error):
            raise
        say_once("gather", f"gather() did not finish: {str(error).splitlines()[0][:300]}")

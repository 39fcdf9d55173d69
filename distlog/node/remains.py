"""Turns what a rank that has ended left outside its spool into events: only spools are shipped."""

from distlog.analysis.failures import fault_file
from distlog.events.job import Exit
from distlog.interruptions import ignoring
from distlog.recording.patching import OUR_FILES
from distlog.recording.place import Place
from distlog.store import layout, progress, ring, unfinished
from distlog.store.files import replace_file

_NEWEST_SEGMENTS = 8


def exit_event(place: Place, rank: int, code: int | None) -> Exit:
    prefix = f"a{place.attempt}-r{rank}-"
    event = Exit(rank=rank, code=code)
    with ignoring(OSError):
        for name, content in unfinished.segments_for(place.spools, prefix + "*").items():
            replace_file(place.spools / name, content)
    states = progress.read_states(place.spools, prefix + "*", ring.calls_to_read(place.world_size))
    if writer := progress.latest_by_rank(states, place.attempt).get(rank):
        event.state, event.writer = states[writer], writer.name
        if fault := fault_file.read(place.spools / (writer.name + progress.FAULT_SUFFIX)):
            event.fault_stack = [frame for frame in fault.stack if not frame.startswith(OUR_FILES)]
            event.code = fault.code if code is None else code
    newest = sorted(layout.segments(place.spools, prefix), key=lambda segment: segment.modified)
    last = {(segment.writer, segment.lane): segment for segment in newest[-_NEWEST_SEGMENTS:]}
    event.segment_bytes = {segment.name: segment.size for segment in last.values()}
    return event

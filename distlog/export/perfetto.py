"""Exports a trace in Chrome's JSON format for Perfetto, with a group of tracks for each rank."""

import collections
import os
import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from distlog.analysis.run import Run
from distlog.events.job import Exit, Failure, Finish, Process, Span, Stall, Steps
from distlog.events.sharding import PlannerCall, Sharding
from distlog.events.timing import IN_A_STEP, TimeWindow
from distlog.events.training import Eviction
from distlog.export.files import writing
from distlog.export.unfolding import rows_by_rank
from distlog.store import layout

_FILE = "trace.json"
_TRACKS = ("set-up", "steps", "spans", "pruning", "incidents")
_KINDS = (
    Process,
    PlannerCall,
    Sharding,
    Steps,
    Span,
    Eviction,
    Failure,
    Stall,
    Exit,
    Finish,
    TimeWindow,
)


class _Event(NamedTuple):
    us: int  # on the clock of rank 0's node
    attempt: int
    step: int | None
    kind: str
    data: dict[str, Any]


class _Slice(NamedTuple):
    track: str
    name: str
    start_us: int
    length_us: int | None  # None for a moment
    details: dict[str, Any]


def export(run: Run, target: str | None) -> str:
    path = target or str(run.path / layout.EXPORTS / _FILE)
    if path.endswith("/") or os.path.isdir(path):
        path = posixpath.join(path, _FILE)
    folder, name = posixpath.split(path)
    with writing(folder, name) as partial, open(partial, "wb") as file:
        file.write(b'{"displayTimeUnit": "ms", "traceEvents": [')
        for number, item in enumerate(_trace(run)):
            file.write((b",\n" if number else b"\n") + msgspec.json.encode(item))
        file.write(b"\n]}\n")
    return path


def _trace(run: Run) -> Iterator[dict[str, Any]]:
    events: dict[int, dict[int, list[_Event]]] = collections.defaultdict(dict)
    for row in rows_by_rank(run, "events", f"kind IN {tuple(kind.kind for kind in _KINDS)}"):
        if row["rank"] is not None:
            us = row["us"] + row["clock_offset_us"]
            event = _Event(us, row["attempt"], row["step"], row["kind"], row["data"] or {})
            if event.kind == TimeWindow.kind and event.data.get("steps"):
                event = _as_steps(event, row["clock_offset_us"])
            events[row["rank"]].setdefault(event.attempt, []).append(event)
    for rank, attempts in sorted(events.items()):
        ordered = (sorted(attempt, key=lambda event: event.us) for attempt in attempts.values())
        yield from _tracks(rank, [piece for attempt in ordered for piece in _slices(attempt)])


def _as_steps(window: _Event, offset_us: int) -> _Event:
    """Formats 1 and 2 had such an event, and no phases in a window of the timeline."""
    data = window.data
    if not (total_ms := round(sum(data.get("phases_ms", {}).values()), 3)):
        return window
    end_us = data["end_us"] + offset_us - round((sum(data["spent_ms"]) - total_ms) * 1000)
    details = {"count": data["steps"], "total_ms": total_ms, "phases_ms": data["phases_ms"]}
    longest_ms = round(data.get("longest_ms", 0) - sum(data["spent_ms"][len(IN_A_STEP) :]), 3)
    details["max_ms"] = max(longest_ms, *data.get("lengths_ms") or [total_ms])
    return window._replace(us=end_us, kind=Steps.kind, data=details)


def _slices(events: list[_Event]) -> Iterator[_Slice]:
    """Turns the events of one rank in one attempt into slices."""
    steps = list(_steps([event for event in events if event.kind == Steps.kind]))
    begin, end = events[0].us, steps[0].start_us if steps else events[-1].us
    yield _Slice("set-up", "set-up", begin, max(end - begin, 0), {"attempt": events[0].attempt})
    yield from steps
    for us, _, step, kind, data in events:
        length = round(data.get("duration_ms", 0) * 1000)
        if kind == Span.kind:
            yield _Slice("spans", str(data.get("name")), us - length, length, data | {"step": step})
        elif kind == PlannerCall.kind:
            yield _Slice("set-up", "plan", us - length, length, {"planner": data.get("planner")})
        elif kind == Sharding.kind:
            yield _Slice("set-up", "shard", us, None, {"module": data.get("module")})
        elif kind == Eviction.kind:
            yield _Slice("pruning", f"{data.get('method')} pass", us, None, data | {"step": step})
        elif kind == Failure.kind:
            details = {"step": step, "traceback": data.get("traceback")}
            yield _Slice("incidents", str(data.get("type")), us, None, details)
        elif kind == Stall.kind:
            yield _Slice("incidents", "stall", us, None, {"idle_seconds": data.get("idle_seconds")})
        elif kind == Exit.kind and data.get("code"):
            yield _Slice("incidents", f"exit code {data['code']}", us, None, {})


def _steps(windows: list[_Event]) -> Iterator[_Slice]:
    """Later steps are timed in windows of several, and each window is one slice."""
    before, free_from = None, 0
    for window in windows:
        last, length = window.step or 0, round(window.data.get("total_ms", 0) * 1000)
        first, start = last - window.data.get("count", 1) + 1, window.us - length
        if before and before.step == first - 1:
            start = min(start, before.us)  # the last window is reported only at the exit
        start = max(start, free_from)
        name = f"step {last}" if first == last else f"steps {first}-{last}"
        yield _Slice("steps", name, start, length, window.data)
        before, free_from = window, start + length


def _tracks(rank: int, slices: list[_Slice]) -> Iterator[dict[str, Any]]:
    pid = rank + 1  # Perfetto takes 0 for the kernel's idle task
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": f"rank {rank}"}}
    yield {"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": rank}}
    lanes: dict[str, list[list[int]]] = collections.defaultdict(list)
    for piece in sorted(slices, key=lambda piece: (piece.start_us, -(piece.length_us or 0))):
        known = len(lanes[piece.track])
        lane = _lane(lanes[piece.track], piece.start_us, piece.start_us + (piece.length_us or 0))
        where = {"pid": pid, "tid": 1 + _TRACKS.index(piece.track) + lane * len(_TRACKS)}
        if lane == known:
            yield {"ph": "M", **where, "name": "thread_name", "args": {"name": piece.track}}
        shape = {"ph": "i"} if piece.length_us is None else {"ph": "X", "dur": piece.length_us}
        named = {"name": piece.name, "cat": piece.track, "args": piece.details}
        yield {**shape, **where, "ts": piece.start_us, **named}


def _lane(lanes: list[list[int]], start: int, end: int) -> int:
    """Perfetto drops a slice that overlaps another without nesting, as threads' spans do."""
    for number, open_until in enumerate(lanes):
        while open_until and open_until[-1] <= start:
            open_until.pop()
        if not open_until or end <= open_until[-1]:
            open_until.append(end)
            return number
    lanes.append([end])
    return len(lanes) - 1

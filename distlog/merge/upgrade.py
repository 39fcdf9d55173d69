"""Turns a run of format 1 or 2 into today's as it is read. No other reader knows those formats.

The run's own files stay as they were written, and so do the events that a user is shown.
"""

import bisect
import collections
import contextlib
import math
from pathlib import Path
from typing import Any

import msgspec

from distlog.events.codec import Payload
from distlog.events.collectives import WaitTimes
from distlog.events.job import Abilities, Steps, Waits
from distlog.events.measured import Phases
from distlog.events.timing import (
    COMMUNICATION,
    COMPUTE,
    DEVICE,
    IN_A_STEP,
    OTHER,
    PARTS,
    DeviceStep,
    Sampled,
    StepWaits,
    TimeWindow,
)
from distlog.merge.rows import Rows, Typed
from distlog.merge.tables import Table, build
from distlog.store import layout, shared
from distlog.store.layout import ESSENTIAL, Segment
from distlog.store.reader import DAMAGE, read_lines

Windows = list[tuple[int | None, TimeWindow]]  # each with its last step
_NO_PART = -1  # format 1 did not measure the parts
_ABILITIES_BY_NAME = {
    "torchrun": Abilities(
        sees_exit_codes=True, names_the_run=True, runs_node_process=True, restarts_ranks=True
    ),
    "spawn": Abilities(sees_exit_codes=True),
}


def abilities(launcher: str, recorded: Abilities | None) -> Abilities | None:
    """Format 1 recorded a launcher's name alone."""
    return recorded or _ABILITIES_BY_NAME.get(launcher)


def segments(format: int, stored: list[Segment], shared_folder: Path) -> list[Segment]:
    """In format 1 each rank's spool had the whole plan. Now plans go to shared files."""
    if format > 1:
        return stored
    shared_folder.mkdir(parents=True)
    return [_with_stubs(segment, shared_folder) for segment in stored]


def _with_stubs(segment: Segment, folder: Path) -> Segment:
    if segment.lane != ESSENTIAL or segment.size < shared.LEAST_BYTES:
        return segment
    with open(folder / segment.name, "wb") as copy:
        for text in read_lines(segment.path):
            if len(text) >= shared.LEAST_BYTES:
                with contextlib.suppress(*DAMAGE, KeyError):
                    text, _ = shared.keep(folder, text)
            copy.write(text)
        return segment._replace(path=copy.name, size=copy.tell())


def trimmed_lanes(format: int, stored: list[Segment]) -> dict[str, list[str]]:
    """Up to format 2, series shared a lane with the log, so what the budget removed is a loss."""
    return layout.lanes_with_gaps(stored) if format > 2 else {}


_TIMES = Table(
    "times",
    (TimeWindow,),
    f"""SELECT (data ->> 'end_us')::BIGINT AS us, attempt, ranks, seqs, step,
        '{TimeWindow.kind}' AS kind, data::VARCHAR AS data FROM events WHERE row IS NULL""",
)


def has_older_times(format: int) -> bool:
    """Up to format 2 there were several clocks, each with an event of its own."""
    return format <= 2


def times(stored: Rows) -> Rows:
    """Returns rows with today's `job.time` events in place of the older ones."""
    kinds = (TimeWindow, Steps, Phases, WaitTimes, Waits)
    upgraded = (
        {"attempt": attempt, "ranks": ranks, "step": step, "data": msgspec.to_builtins(window)}
        for attempt, ranks, events in stored.by_rank(*kinds)
        for step, window in _windows(events)
    )
    return build(_TIMES, stored, upgraded)


def _windows(events: list[Typed[Payload]]) -> Windows:
    by_kind: dict[type, list[Typed[Any]]] = collections.defaultdict(list)
    for event in events:
        by_kind[type(event.data)].append(event)
    steps, phases, waits = ([e.data for e in by_kind[kind]] for kind in (Steps, Phases, WaitTimes))
    divided = [(event.step, event.data) for event in by_kind[TimeWindow]]
    if not (windows := divided or _undivided(by_kind[Steps])):
        return []
    _add_phases(windows, steps, phases)
    _add_device_steps(windows, waits)
    windows[-1][1].waits = [
        StepWaits(step, event.clock, step_ms, {"": waited_ms})
        for event in waits
        for step, step_ms, waited_ms in event.steps
    ]
    for looks in by_kind[Waits]:
        _add_looks(windows, looks.step or 0, looks.data, has_lines=bool(divided))
    return windows


def _undivided(events: list[Typed[Steps]]) -> Windows:
    """Format 1 recorded only how long the steps took."""
    windows = []
    for number, event in enumerate(events):
        count, total_ms = event.data.count, event.data.total_ms
        window = TimeWindow(
            number=number,
            end_us=round(event.time * 1e6),
            steps=count,
            spent_ms=[total_ms if part == OTHER else 0 for part in range(len(PARTS))],
            lengths_ms=[total_ms / count],
        )
        windows.append((event.step, window))
    return windows


def _add_phases(windows: Windows, steps: list[Steps], sampled: list[Phases]) -> None:
    """Each window gets the rank's means, without the first step."""
    steps, sampled = steps[1:] or steps, sampled[1:] or sampled
    count, phases_ms = sum(event.count for event in steps), collections.Counter[str]()
    pipeline_ms = collections.Counter[str]()
    for event in steps:
        phases_ms.update(event.phases_ms)
    for phases in sampled:
        pipeline_ms.update(phases.phases_ms)
    for _, window in windows:
        window.phases_ms = {name: ms / count * window.steps for name, ms in phases_ms.items()}
        window.longest_ms = max((event.max_ms for event in steps), default=0)
        window.pipeline_ms, window.pipeline_steps = dict(pipeline_ms), len(sampled)


def _add_device_steps(windows: Windows, waits: list[WaitTimes]) -> None:
    """A GPU's parts were sums over some steps, and most of its waits lay in their compute."""
    shares = sorted(
        (event.steps[0][0], sum(waited for *_, waited in event.steps) / total_ms)
        for event in waits
        if event.clock == DEVICE and (total_ms := sum(length for _, length, _ in event.steps))
    )
    device_ms: list[float] = []
    for step, window in windows:
        if len(window.device_ms) > COMMUNICATION:
            device_ms = window.device_ms
        if sum(device_ms) <= 0 or not window.steps:
            continue
        step_ms = sum(window.spent_ms[part] for part in IN_A_STEP) / window.steps
        spent = [step_ms * ms / sum(device_ms) for ms in device_ms]
        if shares:
            share = shares[max(bisect.bisect(shares, (step or 0, math.inf)) - 1, 0)][1]
            hidden = min(max(share * step_ms - spent[COMMUNICATION], 0), spent[COMPUTE])
            spent[COMPUTE] -= hidden
            spent[COMMUNICATION] += hidden
        window.device_steps = [DeviceStep(step or 0, spent)]


def _add_looks(windows: Windows, step: int, event: Waits, has_lines: bool) -> None:
    window = next((w for last, w in windows if (last or 0) >= step), windows[-1][1])
    window.looks += event.samples
    window.waiting_looks += event.waiting
    if not has_lines:
        counts = event.busy_at | {"": event.samples - sum(event.busy_at.values())}
        seen = [Sampled(_NO_PART, OTHER, line, count, count) for line, count in counts.items()]
        window.sampled = window.sampled + seen

"""Turns the times of formats 1 and 2 into today's windows. No other code of `timing` knows them.

Those formats had several clocks, each with an event of its own. Format 1 had no `job.time`.
"""

import bisect
import collections
import math
from typing import TypeVar

from msgspec.structs import replace

from distlog.analysis.record import Record
from distlog.events.codec import Payload
from distlog.events.collectives import WaitTimes
from distlog.events.job import Steps, Waits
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

P = TypeVar("P", bound=Payload)
Windows = list[tuple[int | None, TimeWindow]]  # each with its last step
_NO_PART = -1  # format 1 did not measure the parts


def upgraded(record: Record, attempt: int, ranks: dict[int, Windows]) -> dict[int, Windows]:
    """`ranks` has the attempt's `job.time` events. Today's come back as they are."""
    if any(window.longest_ms for windows in ranks.values() for _, window in windows):
        return ranks
    found = {rank: [(step, replace(w)) for step, w in windows] for rank, windows in ranks.items()}
    found = found or _undivided(record, attempt)
    steps, phases = _by_rank(record, Steps, attempt), _by_rank(record, Phases, attempt)
    waits, looks = _by_rank(record, WaitTimes, attempt), _by_rank(record, Waits, attempt)
    for rank, windows in found.items():
        _add_phases(windows, [event for _, event in steps[rank]], [e for _, e in phases[rank]])
        _add_device_steps(windows, [event for _, event in waits[rank]])
        windows[-1][1].waits = windows[-1][1].waits + [
            StepWaits(step, event.clock, step_ms, {"": waited_ms})
            for _, event in waits[rank]
            for step, step_ms, waited_ms in event.steps
        ]
        for step, event in looks[rank]:
            _add_looks(windows, step or 0, event, has_lines=bool(ranks))
    return found


def _by_rank(record: Record, kind: type[P], attempt: int) -> dict[int, list[tuple[int | None, P]]]:
    found = collections.defaultdict(list)
    for event in record.typed(kind, attempt):
        for rank in event.ranks:
            found[rank].append((event.step, event.data))
    return found


def _undivided(record: Record, attempt: int) -> dict[int, Windows]:
    ranks: dict[int, Windows] = collections.defaultdict(list)
    for event in record.typed(Steps, attempt):
        steps = event.data
        for rank in event.ranks:
            window = TimeWindow(
                number=len(ranks[rank]),
                end_us=round(event.time * 1e6),
                steps=steps.count,
                spent_ms=[steps.total_ms if part == OTHER else 0 for part in range(len(PARTS))],
                lengths_ms=[steps.total_ms / steps.count],
            )
            ranks[rank].append((event.step, window))
    return ranks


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
        if len(window.device_ms) == len(PARTS):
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

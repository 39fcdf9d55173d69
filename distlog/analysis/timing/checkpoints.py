"""A run's saves and loads, its last complete checkpoint, and the save that it resumed from."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from distlog.analysis.record import Record
from distlog.events.timing import LOAD, SAVE, Checkpoint
from distlog.interruptions import ignoring
from distlog.merge.manifest import read_manifest
from distlog.store import layout
from distlog.store.layout import RunError, Segment
from distlog.store.reader import parse_line, read_lines

_MAX_SEARCHED_RUNS, _MAX_SEARCHED_BYTES, _SEARCHED_RANKS = 200, 200 << 20, 8
_CLOCK_SLACK_SECONDS = 60
_MARK = f'"kind":"{Checkpoint.kind}"'.encode()


class Transfer(msgspec.Struct, kw_only=True):
    """One rank's save or load."""

    attempt: int
    rank: int
    time: float  # when it began
    step: int | None
    op: str
    function: str
    path: str
    is_state: bool
    size_bytes: int | None
    duration_ms: float | None  # None if it never ended
    error: str | None
    modified_ns: int | None

    @property
    def is_complete(self) -> bool:
        return self.duration_ms is not None and not self.error


class Origin(msgspec.Struct, kw_only=True):
    """The save that an attempt loaded."""

    path: str
    run: str | None = None  # unknown where no run beside this one wrote it
    run_path: str | None = None
    attempt: int | None = None
    step: int | None = None

    @property
    def text(self) -> str:
        if not self.run:
            return self.path
        when = "before its first step" if self.step is None else f"after step {self.step}"
        return f"{self.path}, which {self.run} saved {when}"


_Seen = tuple[int, int, float, int | None, Checkpoint]  # attempt, rank, time and step


def transfers(record: Record) -> list[Transfer]:
    events = record.typed(Checkpoint)
    return _joined((e.attempt, rank, e.time, e.step, e.data) for e in events for rank in e.ranks)


def _joined(events: Iterable[_Seen]) -> list[Transfer]:
    """A call's last event has all that is known of it, and its first the time."""
    found: dict[tuple[int, int, int], Transfer] = {}
    for attempt, rank, time, step, event in events:
        fields = msgspec.structs.asdict(event)
        key = attempt, rank, fields.pop("number")
        began = found[key].time if key in found else time - (event.duration_ms or 0) / 1000
        found[key] = Transfer(attempt=attempt, rank=rank, time=began, step=step, **fields)
    return sorted(found.values(), key=lambda one: (one.attempt, one.time))


def saves_by_step(record: Record, attempt: int) -> list[list[Transfer]]:
    """Each checkpoint as the saves that make it up, oldest first."""
    by_step = collections.defaultdict(list)
    for one in record.derived(transfers):
        if (one.attempt, one.op, one.is_state) == (attempt, SAVE, True):
            by_step[one.step].append(one)
    return list(by_step.values())


def last_complete(record: Record, attempt: int) -> list[Transfer]:
    """Every rank that takes part has ended its save, and no broken save has overwritten it."""
    checkpoints = saves_by_step(record, attempt)
    spoilt: set[str] = set()
    for place in reversed(range(len(checkpoints))):
        saves = checkpoints[place]
        savers = [{one.rank for one in own} for own in checkpoints[max(place - 2, 0) : place + 1]]
        # A rank that has died before its save is known from the checkpoints before.
        has_all = savers[-1] >= set.intersection(*savers[:-1] or savers)
        if has_all and all(one.is_complete and one.path not in spoilt for one in saves):
            return saves
        spoilt |= {one.path for one in saves}
    return []


def origins(record: Record) -> dict[int, Origin]:
    """By attempt, for those that loaded a checkpoint before they trained."""
    own, found = record.derived(transfers), {}
    for attempt in record.manifest.attempts:
        loads = [t for t in own if (t.attempt, t.op, t.is_state) == (attempt.number, LOAD, True)]
        # A script may call `distlog.step` first. One rank's load may fail where another's works.
        if loads := [one for one in loads if not one.step]:
            runs = itertools.chain([(record.path, own)], _earlier_runs(record, loads))
            saved = next(filter(None, (_origin(loads, *run) for run in runs)), None)
            found[attempt.number] = saved or Origin(path=loads[-1].path)
    return found


def _origin(loads: list[Transfer], run: Path, candidates: list[Transfer]) -> Origin | None:
    saves = [one for one in reversed(candidates) if one.op == SAVE and one.is_complete]
    for load in {one.path: one for one in reversed(loads)}.values():
        if save := next((one for one in saves if _is_same_file(one, load)), None):
            return Origin(
                path=load.path,
                run=run.name,
                run_path=str(run),
                attempt=save.attempt,
                step=save.step,
            )
    return None


def _is_same_file(save: Transfer, load: Transfer) -> bool:
    if save.time > load.time:
        return False
    if save.modified_ns and load.modified_ns:
        # A file server may set the time anew when the file is flushed.
        is_as_old = abs(save.modified_ns - load.modified_ns) < (
            2e9 if save.path == load.path else 1
        )
        return is_as_old and save.size_bytes == load.size_bytes
    return save.path == load.path


def _earlier_runs(record: Record, loads: list[Transfer]) -> Iterator[tuple[Path, list[Transfer]]]:
    """Newest first, and straight from their spools: merging each would take too long."""
    folder, left_bytes = record.path.absolute().parent, _MAX_SEARCHED_BYTES
    written = max(one.modified_ns / 1e9 if one.modified_ns else one.time for one in loads)
    names = [name for name in layout.names_in(folder) if layout.RUN_ID.fullmatch(name)]
    for name in sorted(set(names) - {record.path.name}, reverse=True)[:_MAX_SEARCHED_RUNS]:
        segments: list[Segment] = []
        with ignoring(OSError, RunError):  # another user's, or a damaged one
            if (
                left_bytes > 0
                and read_manifest(folder / name).created < written + _CLOCK_SLACK_SECONDS
            ):
                segments = list(layout.run_segments(folder / name, layout.ESSENTIAL))
        # Rank 0 takes part in nearly every save, and a large job has too much to read.
        segments = [one for one in segments if one.writer.rank in range(_SEARCHED_RANKS)]
        left_bytes -= sum(one.size for one in segments)
        yield folder / name, _joined(seen for one in segments for seen in _in_segment(one))


def _in_segment(segment: Segment) -> Iterator[_Seen]:
    attempt, rank = segment.writer.attempt, segment.writer.rank or 0
    with ignoring(OSError, msgspec.ValidationError):
        for text in read_lines(segment.path):
            if _MARK in text and (line := parse_line(text)):
                yield (
                    attempt,
                    rank,
                    line.us / 1e6,
                    line.step,
                    msgspec.convert(line.data, Checkpoint),
                )

"""A run's saves and loads, and the save that it resumed from."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from distlog.analysis.record import Record
from distlog.events.timing import LOAD, NO_WEIGHTS, SAVE, WEIGHTS, Checkpoint
from distlog.merge.manifest import read_manifest
from distlog.store import layout
from distlog.store.layout import RunError, Segment
from distlog.store.reader import parse_line, read_lines
from distlog.store.saved_steps import FILE_TIME_SLACK_NS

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
    holds: str | None
    keys_digest: int | None
    inode: int | None
    is_gone: bool

    @property
    def may_hold_weights(self) -> bool:
        return self.holds in (WEIGHTS, None)

    @property
    def is_folder(self) -> bool:
        return self.function.startswith("torch.distributed.checkpoint.")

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
    """A call's last event has all that is known of it, and its first the time and the step."""
    found: dict[tuple[int, int, int], Transfer] = {}
    first_paths: dict[tuple[int, int, int], str] = {}
    for attempt, rank, time, step, event in events:
        fields = msgspec.structs.asdict(event)
        key = attempt, rank, fields.pop("number")
        began = time - (event.duration_ms or 0) / 1000
        if key in found:
            began, step = found[key].time, found[key].step
        found[key] = Transfer(attempt=attempt, rank=rank, time=began, step=step, **fields)
        first_paths.setdefault(key, event.path)
    folders = collections.defaultdict(list)
    for key, one in found.items():
        if one.op == SAVE and one.is_folder:
            folders[one.attempt, one.step, first_paths[key]].append(one)
    for saves in folders.values():
        _share_folder(saves)
    return sorted(found.values(), key=lambda one: (one.attempt, one.time))


def _share_folder(saves: list[Transfer]) -> None:
    """Only the first rank that writes into a folder notes what becomes of it."""
    if noted := next((one for one in saves if one.inode), None):
        for one in saves:
            if not one.inode:
                one.path, one.is_gone = noted.path, noted.is_gone
                one.inode, one.modified_ns = noted.inode, noted.modified_ns


def origins(record: Record) -> dict[int, Origin]:
    """By attempt, for those that loaded a checkpoint before they trained."""
    of_this_run, found = record.derived(transfers), {}
    for attempt in record.manifest.attempts:
        loads = [
            t for t in of_this_run if (t.attempt, t.op, t.is_state) == (attempt.number, LOAD, True)
        ]
        # A script may call `distlog.step` first. One rank's load may fail where another's works.
        if loads := [one for one in loads if not one.step and one.holds != NO_WEIGHTS]:
            runs = itertools.chain([(record.path, of_this_run)], _earlier_runs(record, loads))
            saved = next(filter(None, (_origin(loads, *run) for run in runs)), None)
            found[attempt.number] = saved or Origin(path=_likeliest_first(loads)[0].path)
    return found


def _likeliest_first(loads: list[Transfer]) -> list[Transfer]:
    """Returns one load for each path: weights before the rest, and later ones before earlier."""
    # Of the ranks that load a folder, only the first notes its time.
    by_path = {one.path: one for one in sorted(loads, key=lambda one: bool(one.modified_ns))}
    return sorted(
        by_path.values(),
        key=lambda one: (one.holds == WEIGHTS, one.may_hold_weights, one.time),
        reverse=True,
    )


def _origin(loads: list[Transfer], run: Path, candidates: list[Transfer]) -> Origin | None:
    saves = [one for one in reversed(candidates) if one.op == SAVE and one.is_complete]
    for load in _likeliest_first(loads):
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
        slack_ns = FILE_TIME_SLACK_NS if save.path == load.path else 1
        is_as_old = abs(save.modified_ns - load.modified_ns) < slack_ns
        return is_as_old and save.size_bytes == load.size_bytes
    return save.path == load.path


def _earlier_runs(record: Record, loads: list[Transfer]) -> Iterator[tuple[Path, list[Transfer]]]:
    """Newest first, and straight from their spools: merging each would take too long."""
    folder, left_bytes = record.path.absolute().parent, _MAX_SEARCHED_BYTES
    written = max(one.modified_ns / 1e9 if one.modified_ns else one.time for one in loads)
    names = layout.run_ids_in(folder)
    for name in sorted(set(names) - {record.path.name}, reverse=True)[:_MAX_SEARCHED_RUNS]:
        segments: list[Segment] = []
        with contextlib.suppress(OSError, RunError):  # another user's, or a damaged one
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
    with contextlib.suppress(OSError, msgspec.ValidationError):
        for text in read_lines(segment.path):
            if _MARK in text and (line := parse_line(text)):
                yield (
                    attempt,
                    rank,
                    line.us / 1e6,
                    line.step,
                    msgspec.convert(line.data, Checkpoint),
                )

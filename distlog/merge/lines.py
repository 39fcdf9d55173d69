"""Events as lines for people: in job.log, `distlog logs` and the merged console."""

import collections
import contextlib
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from distlog.events.job import BUILT_IN_PREFIXES, Clock, End
from distlog.events.ranks import format_ranks
from distlog.settings import LEVELS
from distlog.store.reader import Follower

LOG_KINDS = ("log", "job.exception")
# In SQL: log lines, and the script's own events.
FOR_PEOPLE = "(kind IN {} OR NOT ({}))".format(
    LOG_KINDS, " OR ".join(f"starts_with(kind, '{prefix}')" for prefix in BUILT_IN_PREFIXES)
)
_NUMBER = re.compile(r"((?:(?<![\w.])-)?\d+(?:\.\d+)?(?:e[+-]?\d+)?)", re.ASCII)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LISTED_VALUES = 4
_LINES_PER_POLL = 50_000
_HOLD_SECONDS = 0.7  # for the other nodes' copy of a line to arrive


def printable(text: str) -> str:
    """Recorded text must not be able to steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _COLOUR.sub("", text))


class Entry(msgspec.Struct):
    time: float
    attempt: int
    ranks: list[int]
    step: int | None
    level: str
    levelno: int
    text: str

    @classmethod
    def of(
        cls, at: float, attempt: int, ranks: list[int], step: int | None, kind: str, data: Any
    ) -> "Entry":
        level, text = "EVENT", f"{kind} {msgspec.json.encode(data).decode()}"
        if kind == "log":
            level, text = str(data.get("level")), str(data.get("message"))
            if data.get("extra"):
                text += f" {msgspec.json.encode(data['extra']).decode()}"
            if data.get("traceback"):
                text += f"\n{data['traceback']}"
        elif kind == "job.exception":
            level, text = "ERROR", str(data.get("traceback"))
            if data.get("origin") == "handling":
                level, text = "WARNING", f"being handled: {text}"
        levelno = data.get("levelno") if kind == "log" else None
        levelno = levelno if isinstance(levelno, int) else LEVELS.get(level, LEVELS["INFO"])
        return cls(at, attempt, ranks, step, level, levelno, text.rstrip("\n"))

    def _label(self) -> str:
        return f"[{format_ranks(self.ranks) or 'launcher'}]"

    def log_text(self) -> str:
        at = min(self.time, 1e11)
        clock = f"{time.strftime('%H:%M:%S', time.localtime(at))}.{int(at % 1 * 1000):03}"
        step = "" if self.step is None else f"step {self.step}"
        head = f"{clock} {self._label():<6} {step:<8} {self.level:<7} "
        return printable(head + self.text.replace("\n", "\n    ")) + "\n"

    def console_text(self) -> str:
        level = "" if self.level == "INFO" else f"{self.level}: "
        lines = printable(level + self.text).split("\n")
        return "".join(f"{self._label()} {line}\n" for line in lines)


def fold_numbers(entries: Iterable[Entry]) -> list[Entry]:
    """Joins different ranks' lines that differ only in numbers: 'loss {0.68|0.67}'."""
    return [_join(group) for group in _group(entries)]


def _group(entries: Iterable[Entry]) -> list[list[Entry]]:
    groups: dict[object, list[Entry]] = {}
    seen: dict[object, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for entry in entries:
        # A traceback's numbers are line numbers, and other lines are another error.
        whole = "\n" in entry.text or not entry.ranks
        shape = (entry.text,) if whole else tuple(_NUMBER.split(entry.text)[::2])
        key, ranks = (entry.attempt, entry.step, entry.level, shape), entry.ranks or [-1]
        occurrence = max(seen[key][rank] for rank in ranks)
        for rank in ranks:
            seen[key][rank] = occurrence + 1
        groups.setdefault((key, occurrence), []).append(entry)
    return list(groups.values())


def _join(group: list[Entry]) -> Entry:
    texts = dict(sorted((rank, entry.text) for entry in group for rank in entry.ranks))
    if len({entry.text for entry in group}) == 1:
        return msgspec.structs.replace(group[0], ranks=list(texts))
    columns = zip(*(_NUMBER.split(text) for text in texts.values()), strict=True)
    return msgspec.structs.replace(group[0], ranks=list(texts), text="".join(map(_span, columns)))


def _span(values: tuple[str, ...]) -> str:
    if len(set(values)) == 1:
        return values[0]
    if len(values) <= _LISTED_VALUES:
        return "{" + "|".join(values) + "}"
    return f"{{{min(values, key=float)}..{max(values, key=float)}}}"


class LiveLog:
    """A running job's lines, each held back a moment so that it can fold with its peers'."""

    def __init__(
        self, run: Path, ranks: Iterable[int] = (), wanted: Callable[[Entry], bool] = bool
    ) -> None:
        self.has_ended = False
        self.shown_until = 0.0
        self._offsets_us: dict[int | None, int] = {}
        self._wanted = wanted
        self._follower, self._ranks = Follower(run), set(ranks)
        self._held: list[Entry] = []
        self._arrived: dict[int, float] = {}  # by the entry's id

    def poll(self, ending: bool = False) -> list[Entry]:
        now, new = time.monotonic(), list(itertools.islice(self._read(), _LINES_PER_POLL))
        self._arrived |= {id(entry): now for entry in new}
        groups = _group(sorted(self._held + new, key=lambda entry: entry.time))
        # All up to the last that is due, which keeps each rank's order and starves no line.
        due = [
            number
            for number, group in enumerate(groups, start=1)
            if ending or now - min(self._arrived[id(entry)] for entry in group) >= _HOLD_SECONDS
        ]
        shown, waiting = groups[: max(due, default=0)], groups[max(due, default=0) :]
        self._held = [entry for group in waiting for entry in group]
        self._arrived = {id(entry): self._arrived[id(entry)] for entry in self._held}
        self.shown_until = max([self.shown_until, *(e.time for group in shown for e in group)])
        return [_join(group) for group in shown]

    def _read(self) -> Iterator[Entry]:
        for writer, line in self._follower.poll():
            self.has_ended |= line.kind == End.kind
            if line.kind == Clock.kind:
                with contextlib.suppress(msgspec.ValidationError):
                    clock = msgspec.convert(line.data, Clock)
                    self._offsets_us |= dict.fromkeys(clock.ranks, clock.offset_us)
            elif line.kind in LOG_KINDS and (not self._ranks or writer.rank in self._ranks):
                ranks = [] if writer.rank is None else [writer.rank]
                at = (line.us + self._offsets_us.get(writer.rank, 0)) / 1e6
                entry = Entry.of(at, writer.attempt, ranks, line.step, line.kind, line.data)
                if self._wanted(entry):
                    yield entry

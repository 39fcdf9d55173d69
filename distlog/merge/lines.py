"""Events as lines for people: in job.log, `distlog logs` and the merged console."""

import collections
import contextlib
import re
import time
from collections.abc import Iterable
from typing import Any

import msgspec

from distlog.events.job import BUILT_IN_PREFIXES, RankState
from distlog.events.ranks import format_ranks
from distlog.merge.levels import level_of

LOG_KINDS = ("log", "job.exception")
# In SQL: log lines, and the script's own events.
FOR_PEOPLE = "(kind IN {} OR NOT ({}))".format(
    LOG_KINDS, " OR ".join(f"starts_with(kind, '{prefix}')" for prefix in BUILT_IN_PREFIXES)
)
_NUMBER = re.compile(r"((?:(?<![\w.])-)?\d+(?:\.\d+)?(?:e[+-]?\d+)?)", re.ASCII)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BIDI = r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
_CONTROL = re.compile(rf"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029{_BIDI}]")
_LISTED_VALUES = 4


def printable(text: str) -> str:
    """Recorded text must not be able to steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _COLOUR.sub("", text))


def printable_json(value: Any) -> str:
    """JSON by itself escapes only the first 32 controls."""
    text = msgspec.json.encode(value).decode()
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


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
        text = f"{kind} {msgspec.json.encode(data).decode()}"
        if kind == "log":
            text = str(data.get("message"))
            if data.get("extra"):
                text += f" {msgspec.json.encode(data['extra']).decode()}"
            if data.get("traceback"):
                text += f"\n{data['traceback']}"
        elif kind == "job.exception":
            text = str(data.get("traceback"))
            if data.get("origin") == "handling":
                text = f"being handled: {text}"
            # One that is raised between two steps belongs to the next, as its finding says.
            with contextlib.suppress(msgspec.ValidationError):
                step = msgspec.convert(data.get("state"), RankState, strict=False).current_step
        return cls(at, attempt, ranks, step, *level_of(kind, data), text.rstrip("\n"))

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
    return [join_group(group) for group in group_alike(entries)]


def group_alike(entries: Iterable[Entry]) -> list[list[Entry]]:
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


def join_group(group: list[Entry]) -> Entry:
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

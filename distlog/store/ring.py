"""Lays out the part of a progress record that is written in every step.

It holds the ledger, as a ring of fixed slots, and the metrics that wait for their batch. The hot
core writes them. A change of their layout takes a new version in `progress.py`.
"""

import collections
import itertools
import struct

from distlog.events.job import Ledger, LedgerEntry
from distlog.events.metrics import OpenWindow, Waiting, Window

SLOTS, MAX_DIMENSIONS = 256, 5
PROMPT_PATTERN_EVENTS = 20  # after so many, a change of pattern is for a while only in the ring
_CALLS_OF_ALL_RANKS, _FEWEST_CALLS = 1 << 19, 16
_OLDER_CALLS_OF_A_SITE = 2  # with two, a rank that is one call ahead can still be compared
# An entry's state. One that raised stays where it was.
CALLING, ISSUED, WAITING, RETURNED = range(4)

# The shape comes first. The serial number is written last, so a torn slot has none.
_FIELDS = "BBxxIIqqqqqq"  # state, dimensions, site, calls, position, step, us, values, received
PACKERS = [
    struct.Struct(f"<{n}q{8 * (MAX_DIMENSIONS - n)}x{_FIELDS}").pack_into
    for n in range(MAX_DIMENSIONS + 1)
]
_SLOT, COUNT = struct.Struct(f"<{MAX_DIMENSIONS}q{_FIELDS}"), struct.Struct("<q")
SLOT_BYTES, STATE_AT = _SLOT.size, 8 * MAX_DIMENSIONS
INSIDE_AT = SLOTS * SLOT_BYTES
PATTERN_EVENTS_AT = INSIDE_AT + SLOT_BYTES
METRIC = struct.Struct("<qqqqd")  # as in Waiting; a time of 0 marks a free slot
METRICS_AT, METRIC_SLOTS = PATTERN_EVENTS_AT + COUNT.size, 256
SIZE = METRICS_AT + METRIC_SLOTS * METRIC.size
# Open windows follow the ring, and a window of no values ends them.
_WINDOW, MAX_SERIES = struct.Struct("<qqqqqqddd"), 2000
WINDOWS_BYTES = (MAX_SERIES + 1) * _WINDOW.size


def calls_to_read(world_size: int) -> int:
    """Returns how many calls to read of each rank's ledger, so that a verdict stays quick."""
    return min(max(_CALLS_OF_ALL_RANKS // world_size, _FEWEST_CALLS), SLOTS)


def read(content: bytes, calls: int = SLOTS) -> Ledger:
    [pattern_events] = COUNT.unpack_from(content, PATTERN_EVENTS_AT)
    *slots, inside = _SLOT.iter_unpack(content[:PATTERN_EVENTS_AT])
    used = sorted((slot for slot in slots if slot[-1]), key=lambda slot: slot[-1])
    kept = used[-calls:]
    # The calls that are left out may hold a change, which then counts as an event that is missing.
    may_lack_change = len(kept) < len(used) and pattern_events >= PROMPT_PATTERN_EVENTS
    return Ledger(
        entries=[_entry(slot) for slot in kept],
        older=_latest_of_each_site(used, len(kept)),
        inside=_entry(inside) if inside[-1] else None,
        is_whole=not kept or kept[0][-1] == 1,
        pattern_events=pattern_events + may_lack_change,
    )


def _latest_of_each_site(used: list[tuple[int, ...]], kept: int) -> list[LedgerEntry]:
    """Returns those that are not among the `kept` latest calls, so that no group is left out."""
    older, counts = [], collections.Counter[int]()
    for age, slot in enumerate(reversed(used)):
        site = slot[MAX_DIMENSIONS + 2]
        counts[site] += 1
        if age >= kept and counts[site] <= _OLDER_CALLS_OF_A_SITE:
            older.append(_entry(slot))
    return older[::-1]


def read_metrics(content: bytes) -> list[Waiting]:
    slots = METRIC.iter_unpack(content[METRICS_AT:SIZE])
    return [value for value in map(Waiting._make, slots) if value.us]


def pack_windows(windows: list[OpenWindow]) -> bytes:
    packed = [_WINDOW.pack(number, serial, *window) for number, serial, window in windows]
    return b"".join(packed) + bytes(_WINDOW.size)


def read_windows(content: bytes) -> list[OpenWindow]:
    starts = range(SIZE, len(content) - _WINDOW.size + 1, _WINDOW.size)
    records = (_WINDOW.unpack_from(content, start) for start in starts)
    found = (OpenWindow(number, serial, Window(*fields)) for number, serial, *fields in records)
    return list(itertools.takewhile(lambda one: one.window.values > 0, found))


def _entry(slot: tuple[int, ...]) -> LedgerEntry:
    state, dimensions, site, calls, position, step, us, values, received, _ = slot[MAX_DIMENSIONS:]
    shape = list(slot[: min(dimensions, MAX_DIMENSIONS)])
    return LedgerEntry(site, position, calls, step, us, state, values, received, shape)

"""Compares the settings in two runs' configuration files, and tells a port from a setting."""

import os
import re
from collections.abc import Callable, Iterator

from distlog.analysis.plans.diff import Change, changes
from distlog.analysis.record import Record
from distlog.events.setup import Configuration

_PORT_NAME = re.compile(r"((^|[^A-Za-z]|master)(port|PORT)|Port)s?([-_]?num(ber)?)?$")
_ADDRESS_NAME = re.compile(r"(endpoint|addr(ess)?|host|url|server|master)s?$", re.IGNORECASE)
_PORT = re.compile(r":\d{1,5}\b")
# An image's tag or a ratio also follows a colon, so this wants a sure sign of a host.
_HOST_AND_PORT = re.compile(r"(://[^/\s:]*|\blocalhost|\b\d+\.\d+\.\d+\.\d+|\]):\d{1,5}\b")
# The files of two runs are paired by the first of these that they share.
_LIKENESSES: tuple[Callable[[Configuration], object], ...] = (
    lambda file: (file.option, file.path),
    lambda file: (file.option, os.path.basename(file.path)),
    lambda file: file.option,
    lambda file: os.path.basename(file.path),
)


def is_only_a_port(change: Change) -> bool:
    """Launchers pick a free port for each run."""
    if _PORT_NAME.search(change.name):
        return True
    if not (isinstance(change.before, str) and isinstance(change.after, str)):
        return False
    if _ADDRESS_NAME.search(change.name):
        return _PORT.sub("", change.before) == _PORT.sub("", change.after)
    return _HOST_AND_PORT.sub(r"\1", change.before) == _HOST_AND_PORT.sub(r"\1", change.after)


def compare_files(a: Record, b: Record) -> tuple[list[Change], list[str]]:
    """Returns the settings that changed, and a sentence for each file that was not compared."""
    changed, not_compared = [], []
    for before, after in _pairs(_files(a), _files(b)):
        if before and after and not (before.left_out or after.left_out):
            name = os.path.basename(after.path)
            for change in changes("", before.settings, after.settings):
                changed.append(Change(f"{name}: {change.name}", change.before, change.after))
            continue
        files = [file for file in (before, after) if file]
        reasons = [f"{file.path}: {file.left_out}" for file in files if file.left_out]
        only = f"{files[0].path}: only {'A' if before else 'B'} recorded it"
        not_compared += reasons or [only]
    return changed, list(dict.fromkeys(not_compared))


def _files(record: Record) -> list[Configuration]:
    """Returns the files of the last attempt's first node."""
    events = record.typed(Configuration, record.manifest.attempts[-1].number)
    first_rank = min((rank for event in events for rank in event.ranks), default=0)
    return [event.data for event in events if first_rank in event.ranks]


def _pairs(
    before: list[Configuration], after: list[Configuration]
) -> Iterator[tuple[Configuration | None, Configuration | None]]:
    for likeness in _LIKENESSES:
        for old in list(before):
            if new := next((file for file in after if likeness(file) == likeness(old)), None):
                before.remove(old)
                after.remove(new)
                yield old, new
    yield from ((old, None) for old in before)
    yield from ((None, new) for new in after)

"""Compares a failure with earlier ones, to tell whether it follows a step, a host or a rank."""

import contextlib
import heapq
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from distlog.analysis.record import Record
from distlog.merge.manifest import Manifest, read_manifest
from distlog.merge.merged import is_merged
from distlog.store import layout

STEP, HOST, RANK = "step", "host", "rank"
_LISTED_RUNS = 50  # of the directory's latest, only the manifest is read
_OPENED_RUNS = 5
_OPENING_SECONDS = 3  # no further run is opened after this long
_MOST_EVENTS = 2_000_000  # one larger run alone would take longer than that
_MOST_CHANCE = 1 / 8  # failures that fall on ranks at random may agree this often


class Failed(NamedTuple):
    """Describes the cause of one failed attempt."""

    name: str  # of its attempt or run, for the user
    command: list[str]
    code: str
    error: str  # its type and line, where it was an exception
    step: int | None
    ranks: frozenset[int]  # at fault
    hosts: frozenset[str]  # of those ranks
    world_size: int
    all_hosts: frozenset[str]
    is_hardware: bool


class Recurrence(NamedTuple):
    follows: str
    hosts: list[str]
    ranks: list[int]
    earlier: list[str]  # the names of the failures that agree


def earlier_runs(record: Record) -> Iterator[Record]:
    """Yields a few failed runs from the same directory, the latest first.

    It lists the directory once, and what it reads does not grow with the number of runs.
    """
    path = record.path.resolve()
    names: list[str] = []
    with contextlib.suppress(OSError):
        names = [name for name in os.listdir(path.parent) if layout.RUN_ID.fullmatch(name)]
    # A run's name begins with the second in which it started.
    started = path.name[: len("20250101-120000")]
    older = (name for name in names if name[: len(started)] <= started and name != path.name)
    opened, until = 0, time.monotonic() + _OPENING_SECONDS
    for name in heapq.nlargest(_LISTED_RUNS, older):
        if opened == _OPENED_RUNS or time.monotonic() > until:
            return
        run = path.parent / name
        try:
            if _is_worth_opening(read_manifest(run), record.manifest) and is_merged(run):
                opened += 1
                yield Record(run, db=record.db())
        except (layout.RunError, OSError):  # it is damaged, or another user's
            continue


def _is_worth_opening(other: Manifest, manifest: Manifest) -> bool:
    hosts = manifest.attempts[-1].hosts.keys()
    is_related = other.command == manifest.command or any(
        hosts & attempt.hosts.keys() for attempt in other.attempts
    )
    has_failed = any(
        attempt.partial_ranks or any(code != 0 for code in attempt.exit_codes.values())
        for attempt in other.attempts
    )
    is_small = other.events <= _MOST_EVENTS
    return is_related and has_failed and is_small and other.created < manifest.created


def recurrence(latest: Failed, earlier: list[Failed]) -> Recurrence | None:
    """`earlier` has the latest first. A pattern counts back to the first failure that breaks it."""
    of_job = [one for one in earlier if one.command == latest.command]
    if not latest.is_hardware and (latest.error or latest.step is not None):
        same_place = (latest.code, latest.error, latest.step)
        if alike := _streak(of_job, lambda one: (one.code, one.error, one.step) == same_place):
            return Recurrence(STEP, [], [], [one.name for one in alike])
    return _of_host(latest, earlier) or _of_rank(latest, of_job)


def _streak(failures: list[Failed], agrees: Callable[[Failed], bool]) -> list[Failed]:
    return list(itertools.takewhile(agrees, failures))


def _of_host(latest: Failed, earlier: list[Failed]) -> Recurrence | None:
    if len(latest.hosts) != 1:
        return None
    [host] = latest.hosts
    there = [one for one in earlier if host in one.all_hosts and one.hosts]
    if latest.is_hardware:
        alike = [one for one in there if one.is_hardware and host in one.hosts]
        return Recurrence(HOST, [host], [], [one.name for one in alike]) if alike else None
    alike = _streak(there, lambda one: one.hosts == latest.hosts)
    chance = math.prod(1 / len(one.all_hosts) for one in alike)
    if len(latest.all_hosts) == 1 or chance > _MOST_CHANCE:
        return None
    # A rank that ran on the same host each time cannot be told from that host.
    ranks = sorted(latest.ranks) if all(one.ranks == latest.ranks for one in alike) else []
    return Recurrence(HOST, [host], ranks, [one.name for one in alike])


def _of_rank(latest: Failed, of_job: list[Failed]) -> Recurrence | None:
    if latest.is_hardware or not 0 < len(latest.ranks) < latest.world_size:
        return None
    alike = _streak(of_job, lambda one: one.ranks == latest.ranks and not one.is_hardware)
    if math.prod(len(one.ranks) / one.world_size for one in alike) > _MOST_CHANCE:
        return None
    return Recurrence(RANK, [], sorted(latest.ranks), [one.name for one in alike])

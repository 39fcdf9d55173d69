"""A module of findings describes itself with a `Check`."""

import enum
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from distlog.analysis.findings.facts import Fact
from distlog.analysis.findings.finding import Finding
from distlog.analysis.record import Record


class Stage(enum.IntEnum):
    """Among findings of one severity, causes stand before their effects."""

    HARDWARE = enum.auto()  # a device failed
    SET_UP = enum.auto()  # the ranks were not given the same job
    DISAGREEMENT = enum.auto()  # they did not make the same calls
    EXHAUSTION = enum.auto()  # a GPU ran out of memory
    FAILURE = enum.auto()
    BAD_DATA = enum.auto()
    MODEL_QUALITY = enum.auto()
    PLANNER_INPUTS = enum.auto()
    MEMORY = enum.auto()
    SPEED = enum.auto()
    SLOWDOWN = enum.auto()  # which any of those may have caused
    RECORD = enum.auto()


class CannotTell(Exception):
    """A check raises this, with the reason, if it has its facts and they allow two readings."""


class Scope(NamedTuple):
    """What a check needs in order to call a code clear, and what it has looked at if it does."""

    # They are asked in order, up to the first that is lacking.
    needs: tuple[Fact, ...]
    # A few words, such as "no two ranks had equal batches, in 41 sampled steps".
    compared: str | Callable[[Record], str]


class Check(NamedTuple):
    stage: Stage
    find: Callable[[Record], Iterable[Finding]]  # it runs on whatever is there, even if facts lack
    codes: Mapping[str, Scope]  # each code that it can find

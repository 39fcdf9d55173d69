"""Notices secrets that enter the environment after the start, as from a .env file or a vault."""

import os
from collections.abc import Callable
from typing import Any

from distlog.events import secrets
from distlog.recording import place as places
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import before, wrap
from distlog.recording.recorder import active
from distlog.store import secret_hashes

_observers: list[Callable[[Any, Any], object]] = []


def before_change(observe: Callable[[Any, Any], object]) -> None:
    """Calls `observe` with the name and the value of each variable that is about to be set."""
    if not _observers:
        # Every change of os.environ ends there. Comparing it at each event would cost microseconds.
        wrap(os, "putenv", before(_tell))
    _observers.append(guarded(observe))


def _tell(name: Any, value: Any) -> None:
    for observe in _observers:
        observe(name, value)


def _attach(module: Any) -> None:
    before_change(_note)


def _note(name: Any, value: Any) -> None:
    name = os.fsdecode(name)
    if name == places.VARIABLE:
        return
    found, place = secrets.note_variable(name, os.fsdecode(value)), active().place
    if found and place and place.scratch and place.redirected:
        secret_hashes.add(place.scratch, found)


INTEGRATION = Integration("process.environment", {"os": _attach})

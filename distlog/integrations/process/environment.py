"""Notices secrets that enter the environment after the start, as from a .env file or a vault."""

import os
from typing import Any

from distlog.events import secrets
from distlog.recording import place as places
from distlog.recording.integration import Integration
from distlog.recording.patching import after, wrap
from distlog.recording.recorder import active
from distlog.store import fingerprints


def _attach(module: Any) -> None:
    # Every change of os.environ ends there. Comparing it at each event would cost microseconds.
    wrap(module, "putenv", after(_note))


def _note(result: None, name: Any, value: Any) -> None:
    name = os.fsdecode(name)
    if name == places.VARIABLE:
        return
    found, place = secrets.note_variable(name, os.fsdecode(value)), active().place
    if found and place and place.scratch and place.redirected:
        fingerprints.add(place.scratch, found)


INTEGRATION = Integration("process.environment", {"os": _attach})

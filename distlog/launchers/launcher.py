"""Defines what a launcher says about itself."""

import os
from collections.abc import Callable
from typing import NamedTuple

from distlog.events.job import Abilities


class Launcher(NamedTuple):
    name: str
    abilities: Abilities
    # The rank that it gave this process, or None if it did not start this process as a rank.
    find_rank: Callable[[], int | None] = lambda: None
    # A launcher that only sets variables tells how many ranks it started, and a text they share.
    find_size: Callable[[], int | None] = lambda: None
    find_launch: Callable[[], str] = lambda: ""


def number_from(*variables: str) -> int | None:
    """Returns the number in the first of these environment variables that holds one."""
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)

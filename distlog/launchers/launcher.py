"""What a launcher says about itself."""

import os
from collections.abc import Callable
from typing import NamedTuple

from distlog.events.job import Abilities


class Launcher(NamedTuple):
    name: str
    abilities: Abilities
    # The rank that it gave this process, or None if it did not start this process as a rank.
    find_rank: Callable[[], int | None] = lambda: None
    # Of one that only sets variables: how many ranks it started, and a text that only they share.
    find_size: Callable[[], int | None] = lambda: None
    find_launch: Callable[[], str] = lambda: ""


def number_from(*variables: str) -> int | None:
    """The first of these environment variables that holds a number."""
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)

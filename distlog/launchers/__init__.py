"""Each way to start ranks has a module here, with a `LAUNCHER` that states its abilities."""

import functools

from distlog.launchers.launcher import Launcher
from distlog.recording.integration import values_in


@functools.cache
def all_launchers() -> dict[str, Launcher]:
    return {launcher.name: launcher for launcher in values_in(__name__, "LAUNCHER")}

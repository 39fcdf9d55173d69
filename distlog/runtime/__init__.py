"""Turning distlog on, the launcher's side of a job, and `gather()`."""

import os
import sys


def start_from_environment() -> None:
    """Called by distlog.pth as Python starts."""
    try:
        from distlog.runtime.activation import activate_at_start

        activate_at_start()
    except Exception as error:
        # From a .pth file, Python would print a traceback in every process.
        sys.stderr.write(f"distlog: could not start in process {os.getpid()}: {error!r}\n")

"""Turns distlog on in a process, works out its run and rank, and provides `gather()`."""

import os
import sys


def start_from_environment() -> None:
    """distlog.pth calls this as Python starts."""
    try:
        from distlog.runtime.activation import activate_at_start

        activate_at_start()
    except Exception as error:
        # From a .pth file, Python would print a traceback in every process.
        sys.stderr.write(f"distlog: could not start in process {os.getpid()}: {error!r}\n")

"""When this process began. distlog may be switched on long after that."""

import os
import time

from distlog.interruptions import ignoring


def process_age() -> float:
    """In seconds, and 0 where it is unknown. psutil's is off by up to a second."""
    with ignoring(OSError, ValueError, IndexError), open("/proc/self/stat", "rb") as status:
        ticks = int(status.read().rpartition(b") ")[2].split()[19])
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0)
    return 0.0

"""Adds up the CPU time of Python's garbage collections.

The callback runs no Python code. A signal that arrives during a collection is handled in the next
Python frame, and the collector would swallow the handler's exception. Dynamo would trace it, too.
"""

import gc
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from operator import sub
from time import thread_time

from distlog.recording.integration import Integration
from distlog.recording.recorder import active


def _advancing(iterator: Iterator[None]) -> property:
    """Makes an attribute that takes the iterator's next item whenever it is read."""
    return property(partial(next, iterator))


def _attach(module: object) -> None:
    began, total = deque([thread_time()], maxlen=1), deque([0.0], maxlen=1)
    now = iter(thread_time, None)
    durations = map(sub, now, iter(partial(began.__getitem__, 0), None))

    class Stopwatch:
        start = _advancing(map(began.append, now))
        stop = _advancing(map(total.append, accumulate(durations)))

    def connect() -> None:
        active().timeline.delays.follow_collections(total)

    # The collector calls this with "start" or "stop", and with a dict that serves as the default.
    gc.callbacks.append(partial(getattr, Stopwatch()))
    connect()
    active().on_fork.append(connect)


INTEGRATION = Integration("process.garbage", {"torch": _attach})

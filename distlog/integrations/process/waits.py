"""Samples whether the rank is waiting in a collective. A straggler is the rank that never is.

The samples say at which line it is instead, and see waits that the ledger cannot time.
"""

import collections
from types import FrameType

from distlog.events.job import Waits
from distlog.integrations.process import stacks
from distlog.recording.recorder import active

_SAMPLES_PER_STEP = 6  # so that one long checkpoint counts like any other step
_SAMPLES_PER_EVENT = 200


class WaitSampler:
    def __init__(self) -> None:
        self._step = self._in_step = 0
        self._window = Waits(steps=0, samples=0, waiting=0, busy_at={})

    def sample(self, waiting: bool, frame: FrameType | None) -> None:
        step, window = active().steps.count, self._window
        if step < 2:  # the first step also sets things up
            return
        if step != self._step:
            self._step, self._in_step = step, 0
            window.steps += 1
        if self._in_step >= _SAMPLES_PER_STEP:
            return
        self._in_step += 1
        window.samples += 1
        window.waiting += waiting
        if not waiting and (site := stacks.own_line(frame)):
            window.busy_at[site] = window.busy_at.get(site, 0) + 1
        if window.samples >= _SAMPLES_PER_EVENT:
            self.flush()

    def flush(self) -> None:
        window, self._window = self._window, Waits(steps=0, samples=0, waiting=0, busy_at={})
        if window.samples:
            window.busy_at = dict(collections.Counter(window.busy_at).most_common(5))
            active().observe(window)

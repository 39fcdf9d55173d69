"""Samples whether the rank is waiting in a collective. A straggler is the rank that never is.

Unlike a comparison of timestamps, this needs no clock shared between hosts.
"""

import collections
import os
import sysconfig
from types import FrameType

from distlog.events.job import Waits
from distlog.recording.patching import OUR_FILES
from distlog.recording.recorder import active

_SAMPLES_PER_STEP = 6  # so that one long checkpoint counts like any other step
_SAMPLES_PER_EVENT = 200
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), *OUR_FILES)


class WaitSampler:
    def __init__(self) -> None:
        self.total = 0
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
        self.total += 1
        window.samples += 1
        window.waiting += waiting
        if not waiting and (site := _user_site(frame)):
            window.busy_at[site] = window.busy_at.get(site, 0) + 1
        if window.samples >= _SAMPLES_PER_EVENT:
            self.flush()

    def flush(self) -> None:
        window, self._window = self._window, Waits(steps=0, samples=0, waiting=0, busy_at={})
        if window.samples:
            window.busy_at = dict(collections.Counter(window.busy_at).most_common(5))
            active().observe(window)


def _user_site(frame: FrameType | None) -> str | None:
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if not frame:
        return None
    code = frame.f_code
    return f"{os.path.basename(code.co_filename)}:{frame.f_lineno} in {code.co_name}"

"""Python stacks as lists of 'file:line in function', outermost first."""

import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType

from distlog.recording.patching import OUR_FILES

_MAX_FRAMES = 50


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def of_frame(frame: FrameType | None) -> list[str]:
    return _format(reversed(list(traceback.walk_stack(frame)))) if frame else []


def of_error(error: BaseException) -> list[str]:
    return _format(traceback.walk_tb(error.__traceback__))


def _format(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    places = ((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)
    return [
        f"{file.encode(errors='replace').decode()}:{line} in {name}"
        for file, line, name in places
        if not file.startswith(OUR_FILES)
    ][-_MAX_FRAMES:]

"""Python stacks as lists of 'file:line in function', outermost first."""

import os
import re
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Iterable
from types import FrameType

from distlog.integrations.process import other_threads
from distlog.recording import threads
from distlog.recording.patching import OUR_FILES, WRAPPER_FILES

_MAX_FRAMES = 50
# Whose a file is. PLUMBING is torch, TorchRec, Python's own library and distlog.
OWN, FRAMEWORK, PLUMBING = "own", "framework", "plumbing"
_INSTALLED = re.compile(r"/(site|dist)-packages/")
# The code that torch.fx and Inductor generate has such names.
_GENERATED = re.compile(r"^<eval_with_key>|(^|/)fx_generated_\w+\.py$|/c[a-z2-7]{51}\.py$")
_PLUMBING_PACKAGES = ("torch", "torchrec", "fbgemm_gpu", "wrapt")


class _Owners(dict[str, str]):
    def __missing__(self, file: str) -> str:
        packages = (getattr(sys.modules.get(name), "__path__", ()) for name in _PLUMBING_PACKAGES)
        plumbing = (*OUR_FILES, "<frozen ", *(top + os.sep for tops in packages for top in tops))
        if file.startswith(plumbing) or _GENERATED.search(file):
            owner = PLUMBING
        elif _INSTALLED.search(file):
            owner = FRAMEWORK
        else:
            owner = PLUMBING if file.startswith(sysconfig.get_path("stdlib")) else OWN
        self[file] = owner
        return owner


owner_of = _Owners()


def own_frame(frame: FrameType | None) -> FrameType | None:
    while frame and owner_of[frame.f_code.co_filename] is not OWN:
        frame = frame.f_back
    return frame


def own_line(frame: FrameType | None) -> str | None:
    """The innermost line of the user's own code, such as 'train.py:142 in main'."""
    if not (frame := own_frame(frame)):
        return None
    code = frame.f_code
    return f"{os.path.basename(code.co_filename)}:{frame.f_lineno} in {code.co_name}"


def hash_of_lines(frame: FrameType) -> int:
    """Hashes the lines of the frame's callers, alike in every process."""
    lines = []
    caller = frame.f_back
    while caller:
        lines.append((os.path.basename(caller.f_code.co_filename), caller.f_lineno))
        caller = caller.f_back
    return zlib.crc32(ascii(lines).encode())


def main_frame() -> FrameType | None:
    """Never one of our wrappers, which stand between torch's Python code and its native code."""
    frame = other_threads.frame_of(threads.training().ident)
    while frame and frame.f_back and frame.f_code.co_filename in WRAPPER_FILES:
        frame = frame.f_back
    return frame


def of_frame(frame: FrameType | None) -> list[str]:
    return _format(reversed(list(traceback.walk_stack(frame)))) if frame else []


def without_plumbing(frame: FrameType | None) -> list[str]:
    frames = reversed(list(traceback.walk_stack(frame))) if frame else ()
    return _format(pair for pair in frames if owner_of[pair[0].f_code.co_filename] is not PLUMBING)


def of_error(error: BaseException) -> list[str]:
    return _format(traceback.walk_tb(error.__traceback__))


def _format(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    places = ((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)
    return [
        f"{file.encode(errors='replace').decode()}:{line} in {name}"
        for file, line, name in places
        if not file.startswith(OUR_FILES)
    ][-_MAX_FRAMES:]

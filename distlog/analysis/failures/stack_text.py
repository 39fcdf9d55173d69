"""Cuts stacks and tracebacks to what a reader needs: the user's frames, and the innermost."""

import re

from distlog.events.job import TRACEBACK

_LIBRARY = re.compile(r"(site|dist)-packages/|/lib/python3|<frozen |^\s*(torch|torchrec)/")
_FRAME = re.compile(r'\s*File ".*", line \d+|\s+\S.*:\d+ in \S+$')
_SHOWN_FRAMES = 16
_BRIEF_USER_FRAMES = 3
_BRIEF_LINES = 8


def stack_text(title: str, stack: list[str]) -> str:
    """Keeps only the first and the last frame of each run of library frames."""
    stack = [frame for frame in stack if not frame.startswith("<frozen ")] or stack[-1:]
    library = [False, *(bool(_LIBRARY.search(frame)) for frame in stack), False]
    frames: list[str] = []
    for index, frame in enumerate(stack):
        if not all(library[index : index + 3]):
            frames.append(frame.rpartition("-packages/")[2])
        elif frames[-1] != "...":
            frames.append("...")
    if len(frames) > _SHOWN_FRAMES:
        frames[4 : 5 - _SHOWN_FRAMES] = ["..."]
    return "\n  ".join([title, *frames])


def user_line(stack: list[str]) -> str | None:
    """Returns the innermost frame of the user's code, as 'save (train.py:12)'."""
    user_frames = [frame for frame in stack if not _LIBRARY.search(frame)]
    if not user_frames:
        return None
    place, _, function = user_frames[-1].rpartition(" in ")
    return f"{function} ({place.rpartition('/')[2]})"


def brief(text: str) -> str:
    """Cuts a stack, a traceback or any long text to a few lines, for the job's console."""
    lines = [line for line in text.splitlines() if line.strip(" ^~.")]
    if TRACEBACK in lines:  # the last of a chain
        lines = lines[-1 - lines[::-1].index(TRACEBACK) :]
    frames = [index for index, line in enumerate(lines) if _FRAME.match(line)]
    if not frames:
        return "\n".join(
            lines if len(lines) <= _BRIEF_LINES else [lines[0], "  ...", *lines[2 - _BRIEF_LINES :]]
        )
    user_frames = [index for index in frames if not _LIBRARY.search(lines[index])]
    shown, previous = [lines[0]], -1
    for index in sorted({*user_frames[-_BRIEF_USER_FRAMES:], frames[-1]}):
        if frames.index(index) > previous + 1:
            shown.append("  ...")
        previous = frames.index(index)
        has_code = index + 1 not in frames and "".join(lines[index + 1 : index + 2])[:4].isspace()
        shown += lines[index : index + 1 + has_code]
    message = [line[:300] for line in lines[frames[-1] + 1 :] if not line[:4].isspace()]
    return "\n".join([*shown, *message[:3]])
